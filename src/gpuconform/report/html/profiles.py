"""Reading the profiles of a page."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from markupsafe import Markup

from gpuconform.core.outcomes import FatalError
from gpuconform.core.reading import read_json, validate_versioned
from gpuconform.device.discovery import Device
from gpuconform.profile.section import FILE_NAME, FORMAT_VERSION, Image, ReportSection
from gpuconform.report.html.history import named_file

MAX_PROFILES = 8


@dataclass(frozen=True)
class ProfileFile:
    """This is the part of a profile.json that the page shows."""

    format_version: int
    device: Device
    stack: dict[str, str]
    exhibit: ReportSection | None = None


def read_profiles(paths: Sequence[Path]) -> dict[Path, ProfileFile]:
    """Return the profiles by file. Each path is a profile.json, or a folder that holds one."""
    if len(paths) > MAX_PROFILES:
        raise FatalError(f"{len(paths):,} profiles are more than the limit of {MAX_PROFILES} for one page")
    return {path.resolve(): _read_profile(path) for path in (named_file(given, FILE_NAME) for given in paths)}


def _read_profile(path: Path) -> ProfileFile:
    document: Any = read_json(path)
    profile = validate_versioned(path, document, ProfileFile, FORMAT_VERSION)
    if profile.exhibit:
        return profile
    if not document.get("rows"):
        raise FatalError(f"{path}: field exhibit is missing, so this profile has nothing for the page; leave it out")
    # The plans import torch, which no other page needs.
    from gpuconform.profile.migration import section_from_rows

    return replace(profile, exhibit=section_from_rows(path, document, profile.device))


def image_address(image: Image) -> Markup:
    """Embed the image, so that the page loads nothing. Unlike plain text, Markup is never cut short."""
    # matplotlib takes a second to import, and most pages have no profile.
    from gpuconform.report import images

    return Markup("data:image/png;base64,") + base64.b64encode(images.png(image)).decode()
