"""Options that several commands share."""

from pathlib import Path

import click

from gpuconform.core.outcomes import FatalError
from gpuconform.device.discovery import DEVICE_CHOICES

device = click.option(
    "--device",
    type=click.Choice(DEVICE_CHOICES),
    default="auto",
    help="auto takes the GPU, or the CPU where there is none.",
)
baselines = click.option(
    "--baselines", type=click.Path(path_type=Path), metavar="DIR", help="Use the baselines in this folder alone."
)


def require_reason(reason: str) -> None:
    """Refuse a `--reason` that says nothing, or that cannot be stored."""
    if not any(character.isprintable() and not character.isspace() for character in reason):
        raise FatalError("--reason is empty; say why, for whoever reads the file later")
    try:
        reason.encode()
    except UnicodeEncodeError as error:
        raise FatalError(f"--reason is not valid UTF-8, at character {error.start + 1}") from error
