"""Reading the profiles of a page."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from markupsafe import Markup

from gpuconform.core.outcomes import FatalError
from gpuconform.core.reading import read_versioned
from gpuconform.device.discovery import Device
from gpuconform.report.html.profile_exhibit import FILE_NAME, FORMAT_VERSION, Exhibit, Plot, Raster, Timeline

MAX_PROFILES = 8


@dataclass(frozen=True)
class ProfileFile:
    """The part of a profile.json that the page shows."""

    device: Device
    stack: dict[str, str]
    exhibit: Exhibit | None = None


def read_profiles(paths: Sequence[Path]) -> dict[Path, ProfileFile]:
    """By file. Each path is a profile.json, or a folder that holds one."""
    if len(paths) > MAX_PROFILES:
        raise FatalError(f"{len(paths):,} profiles are more than the limit of {MAX_PROFILES} for one page")
    profiles = {}
    for given in paths:
        try:
            path = given / FILE_NAME if given.is_dir() else given
            if path.exists() and not path.is_file():
                raise FatalError(f"{path}: not a regular file; give a {FILE_NAME}, or a folder that holds one")
        except OSError as error:
            raise FatalError(f"{given}: cannot be read: {error.strerror}") from error
        profile = read_versioned(path, ProfileFile, FORMAT_VERSION)
        if profile.exhibit is None:
            raise FatalError(
                f"{path}: field exhibit is missing, so this profile has nothing for the page; leave it out"
            )
        profiles[path.resolve()] = profile
    return profiles


def image_address(plot: Plot | Raster | Timeline) -> Markup:
    """The image itself, so that the page loads nothing. Unlike plain text, it is never cut short."""
    # matplotlib takes a second to import, and most pages have no profile.
    from gpuconform.report.html import profile_plot, profile_raster, vram_timeline

    if isinstance(plot, Timeline):
        image = vram_timeline.png(plot)
    else:
        image = profile_plot.png(plot) if isinstance(plot, Plot) else profile_raster.png(plot)
    return Markup("data:image/png;base64,") + base64.b64encode(image).decode()
