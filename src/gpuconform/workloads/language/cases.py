"""The case that a model gives each operator, and which subjects meet it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpuconform import operators
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import NotApplicable
from gpuconform.device.discovery import Device
from gpuconform.operators.catalogue import all_subjects, operator_of
from gpuconform.operators.definition import Trial
from gpuconform.operators.language.scaled_products import Scaling
from gpuconform.operators.subjects import BadSupports, Subject
from gpuconform.probes.runner import ProbeRunner
from gpuconform.workloads.language.config import UserModel
from gpuconform.workloads.language.models import MODELS, ModelShape

TOKENS = 256
LOGIT_ROWS = 16
DECODED_SEQUENCES, PAGE_SLOTS, CONTEXT = 4, 16, 1024
MAX_HEADS = 32
MAX_EXPERTS = 8
MAX_WEIGHTS = 2**27
"""A layer with more heads, experts or weights than these is cut, as it is when it is spread over several GPUs."""

MAX_ELEMENTS_WITH_GRADIENTS = {Level.STANDARD: 2**20, Level.DEEP: 2**23}


@dataclass(frozen=True)
class ModelCase:
    """One operator's shape in the model `id`."""

    id: str
    operator: str
    fields: dict[str, Any] = field(compare=False)

    def of(self, subject: Subject) -> Any:
        """Return the case as the subject's operator has it, or raise NotApplicable if the subject declines it."""
        subject.require_support(case := operator_of(subject).cases_from(self.fields)[0])
        return case

    def is_taken_by(self, subject: Subject) -> bool:
        """A `supports` that raises counts as taking it, since that fails the subject's own test."""
        try:
            self.of(subject)
        except (NotApplicable, BadSupports) as error:
            return isinstance(error, BadSupports)
        return True


_EXPERT = {"m": TOKENS, "k": MODELS[0].hidden, "n": MODELS[0].expert_intermediate}
OTHER_CASES = (
    # A training batch has more labels than 16 bits can count.
    ModelCase("many-rows", "cross_entropy", {"rows": 2**17, "vocabulary": 8, "reduction": "mean"}),
    # With these, the standard level judges every subject that it times.
    ModelCase(f"{MODELS[0].id}.expert", "scaled_gemm", {**_EXPERT, "scaling": Scaling.BLOCK}),
    ModelCase(f"{MODELS[0].id}.expert", "scaled_gemm_mxfp4", _EXPERT),
    ModelCase(f"{MODELS[0].id}.expert", "scaled_gemm_nvfp4", _EXPERT),
)


@dataclass(frozen=True)
class ModelProbe:
    """Judges one case on random operands. Subjects that meet equal probes share the reference."""

    case: Any
    level: Level

    def __call__(self, runner: ProbeRunner) -> None:
        # References are computed on the host, so a large case is judged without its gradients.
        small = runner.operator.elements(self.case) <= MAX_ELEMENTS_WITH_GRADIENTS[max(self.level, Level.STANDARD)]
        subject = runner.subject if small else replace(runner.subject, differentiable=False)
        runner.check(Trial(self.case, runner.operator.random(self.case, subject, runner.draws(self.case))))


def subjects(device: Device, level: Level) -> list[Subject]:
    """The smoke level has cases only from a user's models, and brings those to the standard level's subjects."""
    ours = [getattr(operators, name) for name in operators.__all__]
    found = all_subjects(device, max(level, Level.STANDARD))
    return [subject for subject in found if subject.variant and subject.variant.operator in ours]


def timed_subjects(device: Device, level: Level) -> list[Subject]:
    return [subject for subject in subjects(device, level) if subject.timed]


def judged_cases(device: Device, level: Level, models: Sequence[UserModel] = ()) -> list[ModelCase]:
    """`models` are the user's, and are judged at every level."""
    built_in = _distinct(MODELS if level == Level.DEEP else MODELS[: level == Level.STANDARD and device.is_gpu])
    # Decoding a whole layer of 4-bit weights on the host takes longer than all the probes of those operators.
    built_in = [case for case in built_in if level == Level.DEEP or not case.operator.endswith("fp4")]
    return [
        *built_in,
        *(OTHER_CASES if built_in else ()),
        *(case for model in models for case in _distinct([model.shape])),
    ]


def timed_cases(device: Device, level: Level, models: Sequence[UserModel] = ()) -> list[ModelCase]:
    built_in = MODELS[:4] if level >= Level.STANDARD and device.is_gpu else ()
    return [*_distinct(built_in), *(case for model in models for case in _distinct([model.shape]))]


def belongs(subject: Subject, case: ModelCase) -> bool:
    return subject.operator == case.operator


def _distinct(models: Sequence[ModelShape]) -> list[ModelCase]:
    cases: dict[str, ModelCase] = {}
    for model in models:
        for operator, fields in fields_by_operator(model).items():
            cases.setdefault(f"{operator} {fields}", ModelCase(model.id, operator, fields))
    return list(cases.values())


def fields_by_operator(model: ModelShape) -> dict[str, dict[str, Any]]:
    group = model.heads // model.key_heads
    key_heads = min(model.key_heads, max(1, MAX_HEADS // group))
    attention = {"heads": key_heads, "group": group, "size": model.head_size, "window": model.window, "cap": model.cap}
    blocks = CONTEXT // PAGE_SLOTS
    paging = {
        "sequences": DECODED_SEQUENCES,
        "blocks": blocks,
        "slots": PAGE_SLOTS,
        "pages": DECODED_SEQUENCES * blocks,
    }
    product = {"m": TOKENS, "k": model.hidden, "n": _cut(model.intermediate, model.hidden)}
    found: dict[str, dict[str, Any]] = {
        "rms_norm": {"rows": TOKENS, "width": model.hidden},
        "layer_norm": {"rows": TOKENS, "width": model.hidden},
        "softmax": {"rows": LOGIT_ROWS, "width": model.vocabulary},
        "cross_entropy": {"rows": LOGIT_ROWS, "vocabulary": model.vocabulary},
        "swiglu": {"rows": TOKENS, "width": model.intermediate},
        "matmul": {"batch": 1, **product},
        "scaled_gemm": {**product, "scaling": Scaling(model.scaling)},
        "varlen_attention": {"tokens": TOKENS, "sequences": 3, "causal": True, **attention},
        "paged_attention": paging | attention,
    }
    if model.rotary:
        shape = {"tokens": TOKENS, "heads": key_heads * group, "half": model.rotary // 2, "context": CONTEXT}
        found["rope"] = shape | {"interleaved": model.interleaved}
    if not model.hidden % 32:
        found |= {"scaled_gemm_mxfp4": product, "scaled_gemm_nvfp4": product}
    if model.experts:
        n = _cut(model.expert_intermediate, 2 * model.hidden)
        experts = min(model.experts, MAX_EXPERTS, MAX_WEIGHTS // (n * model.hidden))
        found["grouped_gemm"] = {"tokens": TOKENS, "k": model.hidden, "n": n, "experts": experts}
    return found


def _cut(outputs: int, inputs: int) -> int:
    while outputs * inputs > MAX_WEIGHTS:
        outputs //= 2
    return outputs
