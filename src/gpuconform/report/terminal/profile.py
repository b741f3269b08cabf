"""Prints a profile's tables and statements."""

from gpuconform.profile.plan import Profile
from gpuconform.report.terminal.tables import print_table
from gpuconform.report.wording import printable


def print_profile(profile: Profile) -> None:
    """Print the setup, the tables, and last the conclusions, which then stay in sight."""
    print(*map(printable, profile.preamble), sep="\n")
    for table in profile.section.tables:
        print(f"\n{printable(table.title)}")
        print_table(table.headings, table.rows, table.left)
    if profile.statements:
        print("", *(printable(f"{one.heading}: {one.text}") for one in profile.statements), sep="\n")
