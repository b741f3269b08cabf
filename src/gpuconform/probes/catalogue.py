"""Every probe, and which subjects meet it. tests/test_probes.py and `gpuconform.battery` both follow this."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.operators.catalogue import all_subjects
from gpuconform.operators.subjects import Subject
from gpuconform.probes import crossings, drawn, huge, memory, shapes, state, streams, values
from gpuconform.probes.runner import ProbeRunner


@dataclass(frozen=True)
class Probe:
    """A subject meets `run` from `level` up, and a built-in one only from `built_in_level`.

    A subject may decline every case of an `optional` probe. One that compiles for each shape meets only `small` ones,
    and if its operator is declared, also those that vary the values on `few_shapes`.
    """

    run: Callable[[ProbeRunner], object]
    level: Level = Level.STANDARD
    built_in_level: Level = Level.SMOKE
    optional: bool = False
    small: bool = False
    few_shapes: bool = False
    needs_cuda: bool = False

    @property
    def name(self) -> str:
        return self.run.__name__

    def applies(self, subject: Subject, device_kind: str, level: Level) -> bool:
        return (
            level >= max(self.level, self.built_in_level if subject.built_in else Level.SMOKE)
            and (self.small or (self.few_shapes and bool(subject.variant)) or not subject.compiles_each_shape)
            and (device_kind == "cuda" or not self.needs_cuda)
        )

    def subjects(self, device: Device, level: Level) -> list[Subject]:
        return [subject for subject in all_subjects(device, level) if self.applies(subject, device.kind, level)]


def require_distinct_ids(subjects: Iterable[Subject]) -> None:
    """Raise ValueError if two operators of one name have subjects of one id, whose tests would have one id too."""
    seen: dict[tuple[str, str], Subject] = {}
    for subject in subjects:
        if (other := seen.setdefault((subject.operator, subject.id), subject)) is not subject:
            homes = (one.variant.operator.__module__ if one.variant else "gpuconform" for one in (other, subject))
            raise ValueError(
                f"two operators are named {subject.operator}, in {' and in '.join(homes)}, and both have a subject "
                f"{subject.id}; rename one operator or one subject"
            )


PROBES = {
    probe.run: probe
    for probe in (
        Probe(shapes.typical_cases, Level.SMOKE, small=True),
        Probe(shapes.parameter_combinations),
        Probe(values.every_bit),
        Probe(values.extreme_values, few_shapes=True),
        Probe(values.long_sums),
        Probe(values.nan_footprint),
        Probe(values.crosstalk),
        Probe(state.state_across_calls),
        Probe(shapes.views),
        Probe(memory.foreign_memory),
        Probe(shapes.tile_tails),
        Probe(shapes.several_tiles, small=True),
        Probe(shapes.past_the_grid, optional=True),
        Probe(crossings.degenerate_shapes),
        Probe(crossings.crossed_views),
        Probe(streams.side_stream, needs_cuda=True),
        Probe(streams.graph_replay, needs_cuda=True),
        Probe(state.repeats),
        Probe(drawn.drawn_cases),
        Probe(huge.huge_operands, Level.DEEP, optional=True),
        # For all the built-in subjects, this would hold the whole GPU for too long.
        Probe(huge.distant_elements, built_in_level=Level.DEEP),
    )
}
