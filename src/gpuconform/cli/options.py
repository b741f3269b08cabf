"""Options that several commands share."""

from pathlib import Path

import click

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
