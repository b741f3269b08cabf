"""What the health rules share: the symptom that each reports, and the advice that several give."""

from collections.abc import Iterator
from typing import NamedTuple

from gpuconform.health.recording import Recording
from gpuconform.results.record import Severity

RESET = "Drain the GPU and reset it (`nvidia-smi --gpu-reset`) or reboot. If it recurs, contact the vendor."
REBOOT = "Drain the node and power it off and on. If it recurs, have the card, its slot and its cables checked."
SERVICE = "Take the GPU out of service, and send the output of `nvidia-bug-report.sh` to the vendor."
RUN_AGAIN = "Run again. If it recurs, send the output of `nvidia-bug-report.sh` to the vendor."
CHECK_COOLING = "Check the fans, the airflow, the inlet temperature and the seating of the heat sink."
CHECK_ON_HOST = "See whether `nvidia-smi -q` shows it on the host."
PERHAPS_OTHER_INSTANCE = ", perhaps in another MIG instance"


class Symptom(NamedTuple):
    """A health finding without its device and topic."""

    severity: Severity
    message: str
    next_step: str


def unreadable(recording: Recording, what: str, *sensors: str, next_step: str = CHECK_ON_HOST) -> Iterator[Symptom]:
    """Report sensors that could not be read. Even one failed reading leaves an interval of which nothing is known."""
    if errors := recording.errors(*sensors):
        always = not any(recording.numbers(sensor) or recording.listed(sensor) for sensor in sensors)
        yield Symptom(
            "unknown", f"{what} could not be read{'' if always else ' in full'}: {', '.join(errors)}", next_step
        )
