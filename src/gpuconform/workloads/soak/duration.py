"""Parsing the value of `--soak`."""

import argparse
import re

UNITS_S = {"s": 1, "m": 60, "h": 3600}
MAX_H = 168


def duration_s(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,9})([smh])", text)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number with a unit, such as 90s, 10m or 2h")
    seconds = int(found[1]) * UNITS_S[found[2]]
    if not 0 < seconds <= MAX_H * UNITS_S["h"]:
        raise argparse.ArgumentTypeError(f"{text!r} is not between 1s and {MAX_H}h")
    return seconds
