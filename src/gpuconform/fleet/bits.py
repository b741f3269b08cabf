"""Finding GPUs whose outputs differ bitwise from those of most of their kind."""

import re
from collections.abc import Sequence

import numpy as np

from gpuconform.core.outcomes import ExitCode
from gpuconform.fleet.device_results import DeviceResult, value_table
from gpuconform.fleet.findings import FleetFinding

PICKED_AT_RUN_TIME = re.compile(r"\[(?:cudnn|inductor)[.-]")
"""For these subjects a library picks the kernel at run time, as by the free workspace, so healthy cards may differ."""


def digest_outliers(results: Sequence[DeviceResult]) -> tuple[list[FleetFinding], int]:
    """Compare the digests of one kind. Return the findings, and the number of outputs that were compared."""
    table = value_table(results, [result.summary.digests for result in results], "<u8")
    in_minority, disputed = np.zeros_like(table.present), np.zeros_like(table.present)
    agreement = []
    for column in range(len(table.names)):
        digests, present = table.values[:, column].copy(), table.present[:, column].copy()
        distinct, counts = np.unique(digests[present & table.votes], return_counts=True)
        agreement.append(f"{counts.max():,} of {counts.sum():,}")
        if 2 * counts.max() > counts.sum():
            in_minority[present & (digests != distinct[counts.argmax()]), column] = True
        else:
            disputed[:, column] = present
    picked = np.array([PICKED_AT_RUN_TIME.search(name) is not None for name in table.names], np.bool_)

    findings = []
    for row in map(int, np.flatnonzero((in_minority | disputed).any(axis=1))):
        for columns, exit_code, what in (
            (in_minority[row] & ~picked, ExitCode.FAILED, "differ from the majority's"),
            (in_minority[row] & picked, ExitCode.NOT_JUDGED, "differ where a library may have picked another kernel"),
            (disputed[row], ExitCode.NOT_JUDGED, "have no majority, so more GPUs are needed to tell which is wrong"),
        ):
            if columns.any():
                first = int(columns.argmax())
                message = f"{columns.sum():,} of {table.present[row].sum():,} outputs {what}; "
                message += f"the first is {table.names[first]}, on which {agreement[first]} agree"
                findings.append(results[row].finding("bits", exit_code, message, drain=exit_code is ExitCode.FAILED))
    return findings, len(table.names)
