"""The cases that subjects bring with them, as parameters of tests."""

from typing import Any

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import NotRun
from gpuconform.device.discovery import Device
from gpuconform.operators.catalogue import all_subjects, operator_of
from gpuconform.operators.fitting import CaseFinder
from gpuconform.operators.subjects import Subject

DEFAULT = "default"
"""Names the case on which a subject is timed if it has no case of its own, and its operator has no models' shapes."""

TIMED_ON_MODELS = ("conv", "qgemm")


def case_names(device: Device, level: Level) -> list[str]:
    names = [name for subject in all_subjects(device, level) for name in subject.cases]
    return list(dict.fromkeys(names + [DEFAULT] * (level > Level.SMOKE)))


def is_judged(subject: Subject, case: str) -> bool:
    """Whatever is timed is judged too, so that a wrong kernel cannot get a baseline."""
    return case in subject.cases or is_timed(subject, case)


def is_timed(subject: Subject, case: str) -> bool:
    if subject.cases or subject.built_in or (subject.operator in TIMED_ON_MODELS and not subject.variant):
        return subject.timed and case in subject.cases
    return subject.timed and case == DEFAULT


def timed_case(subject: Subject, name: str) -> Any:
    """Return the case of this name. A parameter that it leaves open takes its first value."""
    operator = operator_of(subject)
    if name in subject.cases:
        subject.require_support(case := operator.own_cases(subject.cases[name], subject)[0])
    elif (case := CaseFinder(subject, operator).nearest(operator.cases.gpu_filling)) is None:
        raise NotRun(f"{subject.id} accepts no case that could be found; give it one with cases=")
    return case
