"""Applying the health rules to a GPU's recording. See docs/fleet/health.md."""

from collections.abc import Callable, Iterator

from gpuconform.health import conditions, memory_errors, nvlink, xids
from gpuconform.health.advice import REBOOT, RESET, Symptom
from gpuconform.health.recording import Recording
from gpuconform.results.record import HealthFinding

SENSORS_TOPIC = "sensors"
"""The topic of a GPU about which nothing, or nothing more, could be learnt."""

RULES: dict[str, Callable[[Recording], Iterator[Symptom]]] = {
    "Xid": xids.xids,
    "ECC": memory_errors.ecc,
    "spare memory": memory_errors.spare_memory,
    "clocks": conditions.clocks,
    "temperature": conditions.temperature,
    "power": conditions.power,
    "PCIe": conditions.pcie,
    "NVLink": nvlink.nvlink,
    "processes": conditions.processes,
    "MIG": conditions.mig,
}
FATAL_NVML_ERRORS = {
    "GpuIsLost": Symptom("critical", "the GPU is lost: the driver can no longer reach it", REBOOT),
    "ResetRequired": Symptom("critical", "the driver says that the GPU must be reset", RESET),
}
RUN_DOCTOR = "See whether `nvidia-smi` answers, and what `gpuconform doctor` says."
REPORT_BUG = "This is a bug in gpuconform. Report it with the output of `gpuconform doctor --json`."


def findings_of(device: str, recording: Recording, by_index: bool = False) -> list[HealthFinding]:
    """Apply every rule, and never raise.

    NVML's search by UUID or name fails if any GPU is lost, so only a failed search `by_index` condemns this GPU.
    """
    answers = [*recording.errors(), *([recording.problem] if by_index else [])]
    fatal = [("GPU", symptom) for error, symptom in FATAL_NVML_ERRORS.items() if error in answers]
    symptoms = list(fatal)
    if recording.problem in FATAL_NVML_ERRORS and not fatal:
        symptoms.append(
            ("GPU", Symptom("warning", f"NVML says {recording.problem} of some GPU of this machine", RUN_DOCTOR))
        )
    if recording.problem or not recording.samples:
        what = "were not read to the end" if recording.samples else "could not be read"
        symptoms.append(
            (SENSORS_TOPIC, Symptom("unknown", f"they {what}: {recording.problem or 'no answer yet'}", RUN_DOCTOR))
        )
    for topic, rule in RULES.items() if recording.samples else ():
        try:
            for symptom in rule(recording):
                symptoms.append((topic, symptom))
        except Exception as error:
            symptoms.append((topic, Symptom("unknown", f"could not be judged: {error!r}", REPORT_BUG)))
    # Every sensor of a lost GPU is unreadable, which would bury the cause.
    return [
        HealthFinding(device, topic, *symptom)
        for topic, symptom in symptoms
        if not (fatal and symptom.severity == "unknown")
    ]
