"""Checks scalar instructions against IEEE 754."""

from dataclasses import dataclass

import numpy as np
import torch

from gpuconform.core.finding import Finding
from gpuconform.core.outcomes import NotApplicable
from gpuconform.device.cuda import architecture_on
from gpuconform.workloads.hardware.bit_patterns import generator
from gpuconform.workloads.hardware.every_multiprocessor import compare_with_host, run_everywhere
from gpuconform.workloads.hardware.formats import BF16, in_hex
from gpuconform.workloads.hardware.operations import ScalarOperation
from gpuconform.workloads.hardware.sources import ieee_source
from gpuconform.workloads.hardware.transfer import upload

OPERAND_ROWS = 3


@dataclass(frozen=True)
class ScalarCase:
    operation: ScalarOperation
    draws: int

    @property
    def id(self) -> str:
        return self.operation.id

    @property
    def kernel(self) -> str:
        return self.id.replace("-", "_")


def correctly_rounded(case: ScalarCase, device: torch.device, seed: int) -> Finding:
    operation = case.operation
    if operation.target == BF16 and not architecture_on(device).has_bf16:
        raise NotApplicable("this GPU has no instruction that makes bf16")
    operands = operation.operands(generator(seed, case.id), case.draws)
    expected = operation.reference(operands)

    def describe(index: int) -> str:
        return f"operands {in_hex(operands[:, index], operation.source.width if operation.source else 32)}"

    rows = upload(np.pad(operands, ((0, OPERAND_ROWS - operation.arity), (0, 0))), np.int64, device)
    nan_test = (operation.target.magnitude, operation.target.infinity) if operation.target else (0, 0)
    arguments = (rows, expected.size, *nan_test)
    tallies = run_everywhere(ieee_source(), case.kernel, arguments, expected, device)
    return compare_with_host("IEEE bits", tallies, expected, 1, describe)
