"""What the rules have in common: their result, and the next steps that several name."""

from collections.abc import Iterator
from typing import NamedTuple

from gpuconform.health.recording import Recording
from gpuconform.results.record import Severity

RESET = "Drain the GPU and reset it (`nvidia-smi --gpu-reset`) or reboot. If it recurs, contact the vendor."
REBOOT = "Drain the node and power it off and on. If it recurs, have the card, its slot and its cables checked."
SERVICE = "Take the GPU out of service, and send the output of `nvidia-bug-report.sh` to the vendor."
WATCH = "Run again. If it recurs, send the output of `nvidia-bug-report.sh` to the vendor."
COOLING = "Check the fans, the airflow, the inlet temperature and the seating of the heat sink."
ON_THE_HOST = "See whether `nvidia-smi -q` shows it on the host."
NEIGHBOUR = ", perhaps in another MIG instance"


class Symptom(NamedTuple):
    severity: Severity
    message: str
    next_step: str


def unread(recording: Recording, what: str, *sensors: str, next_step: str = ON_THE_HOST) -> Iterator[Symptom]:
    """Even one failed reading leaves a time about which nothing is known."""
    if errors := recording.errors(*sensors):
        always = not any(recording.numbers(sensor) or recording.members(sensor) for sensor in sensors)
        yield Symptom(
            "unknown", f"{what} could not be read{'' if always else ' in full'}: {', '.join(errors)}", next_step
        )
