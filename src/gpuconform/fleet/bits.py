"""Which GPUs give other bits than most of their kind."""

import re
from collections.abc import Sequence

import numpy as np

from gpuconform.core.outcomes import ExitCode
from gpuconform.fleet.findings import FleetFinding
from gpuconform.fleet.members import Member, table_of

LIBRARY_PICKS = re.compile(r"\[(?:cudnn|inductor)[.-]")
"""Subjects whose kernel a library picks at run time, as by the workspace that is free, so healthy cards may differ."""


def odd_bits(members: Sequence[Member]) -> tuple[list[FleetFinding], int]:
    """Of members of one kind. Also the number of outputs that were compared."""
    table = table_of(members, [member.summary.digests for member in members], "<u8")
    odd, disputed = np.zeros_like(table.held), np.zeros_like(table.held)
    agreement = []
    for column in range(len(table.names)):
        digests, held = table.values[:, column].copy(), table.held[:, column].copy()
        distinct, counts = np.unique(digests[held & table.votes], return_counts=True)
        agreement.append(f"{counts.max():,} of {counts.sum():,}")
        if 2 * counts.max() > counts.sum():
            odd[held & (digests != distinct[counts.argmax()]), column] = True
        else:
            disputed[:, column] = held
    picked = np.array([LIBRARY_PICKS.search(name) is not None for name in table.names], np.bool_)

    findings = []
    for row in map(int, np.flatnonzero((odd | disputed).any(axis=1))):
        for columns, exit_code, what in (
            (odd[row] & ~picked, ExitCode.FAILED, "differ from the majority's"),
            (odd[row] & picked, ExitCode.NOT_JUDGED, "differ where a library may have picked another kernel"),
            (disputed[row], ExitCode.NOT_JUDGED, "have no majority, so more GPUs are needed to tell which is wrong"),
        ):
            if columns.any():
                first = int(columns.argmax())
                message = f"{columns.sum():,} of {table.held[row].sum():,} outputs {what}; "
                message += f"the first is {table.names[first]}, on which {agreement[first]} agree"
                findings.append(members[row].finding("bits", exit_code, message, drain=exit_code is ExitCode.FAILED))
    return findings, len(table.names)
