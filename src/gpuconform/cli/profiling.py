"""What every `gpuconform profile` command does before and after its timing."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpuconform.core.outcomes import FatalError
from gpuconform.device.discovery import Device, find_devices, resolve_backend

if TYPE_CHECKING:
    from gpuconform.report.html.profile_exhibit import Plot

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


def chosen(option: str, text: str, known: Collection[str]) -> list[str]:
    """Of a list such as "a,b", each once, or "all"."""
    names = list(known if text == "all" else dict.fromkeys(text.split(",")))
    if unknown := [name for name in names if name not in known]:
        raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(known)}", param_hint=option)
    return names


def prepare(device: str, out: Path | None, on_vulkan: bool = False) -> Device:
    """Whatever would stop the command shows before the timing. `on_vulkan` says that it can run there."""
    from gpuconform.core.files import make_folder
    from gpuconform.device.cuda import require_toolchain

    if device == "vulkan" and not on_vulkan:
        raise FatalError("--device=vulkan: this workload has no Vulkan form; use auto, cuda or cpu")
    (found,) = find_devices(resolve_backend(device) if on_vulkan else device)
    if found.is_cuda:
        require_toolchain()
    if out:
        make_folder(out)
    return found


def write_profile(out: Path, device: Device, content: Mapping[str, object], beside: Sequence[Device] = ()) -> None:
    from gpuconform.core.files import write_json
    from gpuconform.device.stack import stack_of
    from gpuconform.report.html.profile_exhibit import FILE_NAME, FORMAT_VERSION

    about = {"format_version": FORMAT_VERSION, "device": asdict(device), "stack": stack_of([device, *beside])}
    write_json(out / FILE_NAME, about | dict(content))


def write_plots(out: Path, plots: Mapping[str, Plot]) -> None:
    """Each under the stem of its file's name."""
    from gpuconform.core.files import write_bytes
    from gpuconform.report.html.profile_plot import png

    for stem, plot in plots.items():
        write_bytes(out / f"{stem}.png", png(plot))
