"""The operator that judges each subject."""

from typing import Any

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.operators.attention.operator import Attention
from gpuconform.operators.conv2d.operator import Conv
from gpuconform.operators.declared.operator import operator_for
from gpuconform.operators.definition import Operator
from gpuconform.operators.quantized_gemm.operator import Qgemm
from gpuconform.operators.subjects import Subject, registered

OPERATORS: dict[str, Operator[Any]] = {operator.name: operator for operator in (Conv(), Qgemm(), Attention())}
"""The operators that draw their cases by code of their own. Any other is declared with `gpuconform.operator`."""


def operator_of(subject: Subject) -> Operator[Any]:
    return operator_for(subject.variant, subject.dtype) if subject.variant else OPERATORS[subject.operator]


def require_judgeable(subject: Subject) -> None:
    """Raise ValueError if the subject's formula or one of its own cases is unusable."""
    operator = operator_of(subject)
    for fields in subject.cases.values():
        try:
            operator.own_cases(fields, subject)
        except ValueError as error:
            raise ValueError(f"subject {subject.name!r}: in cases, {fields}: {error}") from None


def all_subjects(device: Device, level: Level) -> list[Subject]:
    """Those of one operator are neighbours, so that they share references."""
    subjects = registered(None, device.kind, level)
    order = list(dict.fromkeys([*OPERATORS, *(subject.operator for subject in subjects)]))
    return sorted(subjects, key=lambda subject: order.index(subject.operator))
