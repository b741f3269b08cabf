"""What every `gpuconform profile` command does before and after its timing."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import click

from gpuconform.device.discovery import Device, find_devices

FORMAT_VERSION = 1

out = click.option(
    "--out", type=click.Path(path_type=Path), metavar="DIR", help="Write profile.json, tables and plots here."
)


def whole_numbers(option: str, text: str, largest: int) -> list[int]:
    """Of a list such as "1,16", each once."""
    sizes = click.IntRange(1, largest)
    try:
        return list(dict.fromkeys(sizes(word) for word in text.split(",")))
    except click.BadParameter as error:
        raise click.BadParameter(error.message, param_hint=option) from error


def prepare(device: str, out: Path | None) -> Device:
    """Whatever would stop the command shows before the timing."""
    from gpuconform.device.cuda import require_toolchain
    from gpuconform.results.files import make_folder

    (found,) = find_devices(device)
    if found.is_gpu:
        require_toolchain()
    if out:
        make_folder(out)
    return found


def write_profile(out: Path, device: Device, content: Mapping[str, object]) -> None:
    from gpuconform.device.stack import stack_versions
    from gpuconform.results.files import write_file

    about = {"format_version": FORMAT_VERSION, "device": asdict(device), "stack": stack_versions(device.is_gpu)}
    write_file(out / "profile.json", about | dict(content))
