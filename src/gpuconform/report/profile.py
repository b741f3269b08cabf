"""The one renderer of profiles: tables for the terminal, profile.json, CSV files and images."""

from collections.abc import Sequence
from pathlib import Path

from gpuconform.core.files import write_bytes, write_json
from gpuconform.device.discovery import Device
from gpuconform.device.stack import stack_of
from gpuconform.profile.plan import Profile
from gpuconform.profile.section import FILE_NAME, FORMAT_VERSION
from gpuconform.report.terminal.tables import print_table, write_csv
from gpuconform.report.wording import printable


def print_profile(profile: Profile) -> None:
    """Print the statements last, where a terminal leaves them in sight."""
    print(*map(printable, profile.preamble), sep="\n")
    for table in profile.section.tables:
        print(f"\n{printable(table.title)}")
        print_table(table.headings, table.rows, table.left)
    if profile.statements:
        print("", *(printable(f"{one.heading}: {one.text}") for one in profile.statements), sep="\n")


def write_profile_json(profile: Profile, devices: Sequence[Device], out: Path) -> None:
    about = {"format_version": FORMAT_VERSION, "device": devices[0], "stack": stack_of(list(devices))}
    write_json(out / FILE_NAME, {**about, **profile.fields, "exhibit": profile.section})


def write_profile(profile: Profile, devices: Sequence[Device], out: Path) -> None:
    # matplotlib takes a second to import, which a command that only prints need not wait for.
    from gpuconform.report import images

    write_profile_json(profile, devices, out)
    for stem, table in profile.csv.items():
        write_csv(out / f"{stem}.csv", [table.headings, *(list(map(printable, row)) for row in table.rows)])
    for stem, image in profile.images.items():
        write_bytes(out / f"{stem}.png", images.png(image))
