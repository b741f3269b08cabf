"""What was read from one GPU. `gpuconform doctor --json` saves it, and the project's tests replay it."""

from dataclasses import dataclass, field

Reading = int | list[int] | str
"""A sensor's value, or a string that says why there is none, mostly the name of NVML's error."""

Sample = dict[str, Reading]


@dataclass
class Recording:
    """The samples of one GPU. The first and the last hold every sensor, and the others only the cheap ones.

    `before_ours` says that the first was taken before the suite used the GPU. `problem` is what ended it early.
    """

    name: str | None = None
    uuid: str | None = None
    samples: list[Sample] = field(default_factory=list)
    before_ours: bool = False
    problem: str | None = None

    @property
    def is_instance(self) -> bool:
        return (self.uuid or "").startswith("MIG-")

    def numbers(self, sensor: str) -> list[int]:
        return [value for sample in self.samples if isinstance(value := sample.get(sensor), int)]

    def listed(self, sensor: str) -> list[int]:
        return [one for value in self.lists(sensor) for one in value]

    def lists(self, sensor: str) -> list[list[int]]:
        return [value for sample in self.samples if isinstance(value := sample.get(sensor), list)]

    def last(self, sensor: str) -> int | None:
        return next(reversed(self.numbers(sensor)), None)

    def rise(self, sensor: str) -> int:
        """Return how far a counter rose. One that was cleared meanwhile has not risen."""
        numbers = self.numbers(sensor)
        return max(0, numbers[-1] - numbers[0]) if numbers else 0

    def errors(self, *sensors: str) -> list[str]:
        values = (sample.get(sensor) for sample in self.samples for sensor in sensors or sample)
        return sorted({value for value in values if isinstance(value, str)})
