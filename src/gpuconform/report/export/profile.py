"""The files of a profile: profile.json, CSV files and images."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from gpuconform.core.files import write_bytes, write_json
from gpuconform.device.discovery import Device
from gpuconform.device.stack import stack_of
from gpuconform.profile.plan import Profile
from gpuconform.profile.section import FILE_NAME, FORMAT_VERSION
from gpuconform.report.wording import printable


def write_profile_json(profile: Profile, devices: Sequence[Device], out: Path) -> None:
    about = {"format_version": FORMAT_VERSION, "device": devices[0], "stack": stack_of(list(devices))}
    write_json(out / FILE_NAME, {**about, **profile.fields, "exhibit": profile.section})


def write_profile(profile: Profile, devices: Sequence[Device], out: Path) -> None:
    # matplotlib takes a second to import, which a command that only prints need not wait for.
    from gpuconform.report import images

    write_profile_json(profile, devices, out)
    for stem, table in profile.csv.items():
        csv.writer(text := io.StringIO()).writerows([table.headings, *(map(printable, row) for row in table.rows)])
        write_bytes(out / f"{stem}.csv", text.getvalue().encode())
    for stem, image in profile.images.items():
        write_bytes(out / f"{stem}.png", images.png(image))
