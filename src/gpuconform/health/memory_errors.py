"""Rules for what the GPU's memory reports as an error: ECC and spare memory."""

from collections.abc import Iterator

from gpuconform.health.advice import PERHAPS_OTHER_INSTANCE, RESET, RUN_AGAIN, SERVICE, Symptom, unreadable
from gpuconform.health.recording import Recording

OLD_ECC_ERRORS = "uncorrectable errors stand at"


def ecc(recording: Recording) -> Iterator[Symptom]:
    if recording.last("ecc_enabled") == 0:
        yield Symptom(
            "unknown", "ECC is off, so memory errors go uncounted", "To count them: `nvidia-smi -e 1`; reboot."
        )
        return
    if new := recording.rise("ecc_uncorrected"):
        message = f"uncorrectable errors rose by {new}" + PERHAPS_OTHER_INSTANCE * recording.is_instance
        yield Symptom("warning" if recording.is_instance else "critical", message, RESET)
    elif old := recording.last("ecc_uncorrected"):
        yield Symptom("warning", f"{OLD_ECC_ERRORS} {old} since the driver was loaded, none new", RESET)
    if new := recording.rise("ecc_corrected"):
        yield Symptom("warning", f"corrected errors rose by {new}", RUN_AGAIN)
    yield from unreadable(recording, "the error counts", "ecc_corrected", "ecc_uncorrected")


def spare_memory(recording: Recording) -> Iterator[Symptom]:
    """Report remapped rows, from Ampere on, or else retired pages. No card has both."""
    retires = not recording.numbers("rows_pending") and recording.numbers("pages_pending")
    kind, what = ("pages", "retired pages") if retires else ("rows", "remapped rows")
    if recording.last("rows_failed") == 1:
        yield Symptom("critical", "a faulty row could not be remapped", SERVICE)
    if recording.last(f"{kind}_pending") == 1:
        yield Symptom("warning", f"{what} are pending, and take effect only after a reset", RESET)
    if new := recording.rise(f"{kind}_corrected") + recording.rise(f"{kind}_uncorrected"):
        yield Symptom("warning", f"{what} rose by {new}", RUN_AGAIN)
    elif old := recording.last(f"{kind}_uncorrected"):
        yield Symptom("note", f"{what} after uncorrectable errors stand at {old}", "None, unless the count grows.")
    yield from unreadable(recording, what, f"{kind}_corrected", f"{kind}_uncorrected", f"{kind}_pending")
