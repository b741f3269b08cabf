"""From a recording to findings. See docs/fleet/health.md."""

from collections.abc import Callable, Iterator

from gpuconform.health import conditions, errors, xids
from gpuconform.health.advice import REBOOT, RESET, Symptom
from gpuconform.health.recording import Recording
from gpuconform.results.record import HealthFinding

SENSORS_TOPIC = "sensors"
"""The topic of a GPU about which nothing, or nothing more, could be learnt."""

RULES: dict[str, Callable[[Recording], Iterator[Symptom]]] = {
    "Xid": xids.xids,
    "ECC": errors.ecc,
    "spare memory": errors.spare_memory,
    "clocks": conditions.clocks,
    "temperature": conditions.temperature,
    "power": conditions.power,
    "PCIe": conditions.pcie,
    "processes": conditions.processes,
    "MIG": conditions.mig,
}
FATAL = {
    "GpuIsLost": Symptom("critical", "the GPU is lost: the driver can no longer reach it", REBOOT),
    "ResetRequired": Symptom("critical", "the driver says that the GPU must be reset", RESET),
}
RUN_DOCTOR = "See whether `nvidia-smi` answers, and what `gpuconform doctor` says."
REPORT_BUG = "This is a bug in gpuconform. Report it with the output of `gpuconform doctor --json`."


def findings_of(device: str, recording: Recording, by_index: bool = False) -> list[HealthFinding]:
    """Never raises. A search by UUID or name fails if any GPU is lost, so only one `by_index` condemns this one."""
    answers = [*recording.errors(), *([recording.problem] if by_index else [])]
    fatal = [("GPU", sign) for error, sign in FATAL.items() if error in answers]
    signs = list(fatal)
    if recording.problem in FATAL and not fatal:
        signs.append(
            ("GPU", Symptom("warning", f"NVML says {recording.problem} of some GPU of this machine", RUN_DOCTOR))
        )
    if recording.problem or not recording.samples:
        what = "were not read to the end" if recording.samples else "could not be read"
        signs.append(
            (SENSORS_TOPIC, Symptom("unknown", f"they {what}: {recording.problem or 'no answer yet'}", RUN_DOCTOR))
        )
    for topic, rule in RULES.items() if recording.samples else ():
        try:
            for sign in rule(recording):
                signs.append((topic, sign))
        except Exception as error:
            signs.append((topic, Symptom("unknown", f"could not be judged: {error!r}", REPORT_BUG)))
    # Every sensor of a lost GPU is unreadable, which would bury the cause.
    return [HealthFinding(device, topic, *sign) for topic, sign in signs if not (fatal and sign.severity == "unknown")]
