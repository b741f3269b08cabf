"""Rules for the driver's own reports: Xid events, and the recovery action that it asks for.

The classes follow https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html.
"""

from collections import Counter
from collections.abc import Iterator

from gpuconform.health.advice import PERHAPS_OTHER_INSTANCE, REBOOT, RESET, RUN_AGAIN, SERVICE, Symptom, unreadable
from gpuconform.health.recording import Recording

READ_KERNEL_LOG = "Look for `NVRM: Xid` in the host's kernel log, and look it up in NVIDIA's Xid catalogue."
IGNORE_UNLESS_FAILED = (
    "None, unless a test failed: a probe, a known fault or a stopped worker can raise it on a sound GPU."
)

COPY_ENGINES = (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136))
MEDIA_ENGINES = (60, 68, 82, 83, 84, 86, 88, 89, *range(96, 106), 139, 142)
RECOVERY_CHANGED = 154

# An Xid is critical only if no program should be able to cause it. Where the catalogue's action depends on details
# that only the kernel's log has, the Xid is a warning and the driver's recovery action decides.
XIDS = {
    8: Symptom("warning", "the GPU stopped processing, which a long kernel can cause too", RUN_AGAIN),
    **dict.fromkeys(
        (11, 25, 32, 69, 80), Symptom("warning", "the GPU was sent invalid or corrupted commands", RUN_AGAIN)
    ),
    13: Symptom("note", "a kernel raised an exception", IGNORE_UNLESS_FAILED),
    31: Symptom("note", "a kernel used a bad address", IGNORE_UNLESS_FAILED),
    **dict.fromkeys((37, 38, 44, 66, 67), Symptom("warning", "an error in switching contexts", RUN_AGAIN)),
    **dict.fromkeys(COPY_ENGINES, Symptom("warning", "a copy engine raised an exception", RUN_AGAIN)),
    43: Symptom("note", "a program's work was stopped after its own fault", IGNORE_UNLESS_FAILED),
    45: Symptom("note", "the driver cleaned up after a program", IGNORE_UNLESS_FAILED),
    46: Symptom("critical", "the GPU timed out and stopped processing", RESET),
    48: Symptom("critical", "a double-bit ECC error", RESET),
    54: Symptom(
        "critical", "auxiliary power is not connected", "Power the node off, and reseat the card's power cables."
    ),
    **dict.fromkeys(MEDIA_ENGINES, Symptom("warning", "a video or image engine raised an exception", RUN_AGAIN)),
    62: Symptom("critical", "a micro-controller halted", RESET),
    63: Symptom("warning", "memory was marked for remapping", "Reset the GPU when it is next idle."),
    64: Symptom("critical", "remapping memory failed", SERVICE),
    **dict.fromkeys((74, *range(144, 151)), Symptom("warning", "an NVLink error, which its peer can cause too", RESET)),
    79: Symptom("critical", "the GPU fell off the bus", REBOOT),
    92: Symptom("warning", "a high rate of single-bit ECC errors", RUN_AGAIN),
    94: Symptom("critical", "a memory error, contained to one program", RESET),
    95: Symptom("critical", "a memory error that was not contained", RESET),
    **dict.fromkeys((106, 107), Symptom("note", "a test message of the management bus", "None.")),
    109: Symptom("warning", "a context switch timed out, which a program can cause too", RUN_AGAIN),
    110: Symptom("critical", "a security fault in the hardware", RESET),
    119: Symptom("critical", "the GPU's firmware did not answer", RESET),
    120: Symptom("critical", "an error in the GPU's firmware", RESET),
    **dict.fromkeys((121, 159), Symptom("warning", "an error on the chip-to-chip link", READ_KERNEL_LOG)),
    136: Symptom("critical", "an NVLink could not be trained", RESET),
    140: Symptom("critical", "an ECC error that the driver could not recover from", RESET),
    143: Symptom("critical", "the GPU could not be initialized", RESET),
    151: Symptom("critical", "confidential computing could not rotate its keys", "Restart the virtual machine."),
    RECOVERY_CHANGED: Symptom("warning", "the driver changed the recovery action that it asks for", READ_KERNEL_LOG),
    155: Symptom("critical", "an NVLink was taken down", RESET),
    156: Symptom("critical", "a faulty unit was retired, which takes effect only after a reset", RESET),
    **dict.fromkeys((157, 161), Symptom("warning", "a faulty unit or memory channel could not be retired", RUN_AGAIN)),
    158: Symptom("critical", "a fatal timeout in the GPU", RESET),
    160: Symptom("warning", "a memory channel was marked for retirement", "Reset the GPU when it is next idle."),
    167: Symptom("critical", "a fatal timeout on PCIe", REBOOT),
    169: Symptom("critical", "the security micro-controller halted", RESET),
    171: Symptom("critical", "an uncorrectable error in DRAM", RESET),
    172: Symptom("critical", "an uncorrectable error in SRAM", RESET),
}
# Under MIG, these may have hit another instance than ours.
PER_INSTANCE_XIDS = (48, 94, 171, 172)

# The keys are nvmlDeviceGpuRecoveryAction_t, in which 0 is none.
RECOVERY_ACTIONS = {
    1: Symptom("critical", "a reset of the GPU", RESET),
    2: Symptom("critical", "a reboot of the node", REBOOT),
    3: Symptom("warning", "an end to peer-to-peer traffic", "Stop the jobs that use NVLink, and run again."),
    4: Symptom("critical", "the GPU to be drained and reset", RESET),
    5: Symptom("warning", "a recovery of the IMEX domain", READ_KERNEL_LOG),
    6: Symptom("critical", "a reset of the GPU's bus", REBOOT),
    7: Symptom("critical", "a reboot of the system", REBOOT),
}


def xids(recording: Recording) -> Iterator[Symptom]:
    for xid, count in sorted(Counter(recording.listed("xids")).items()):
        severity, meaning, next_step = XIDS.get(
            xid, Symptom("warning", "not one that the suite knows", READ_KERNEL_LOG)
        )
        if recording.is_instance and xid in PER_INSTANCE_XIDS:
            severity, meaning = "warning", meaning + PERHAPS_OTHER_INSTANCE
        if xid == RECOVERY_CHANGED and not isinstance(recording.samples[-1].get("recovery_action"), int):
            severity, meaning = "critical", f"{meaning}, and it could not be read, so it may be a reset"
        yield Symptom(severity, f"{count} × Xid {xid}: {meaning}", next_step)
    yield from unreadable(recording, "Xid events", "events", next_step=READ_KERNEL_LOG)
    # The recovery action outlasts the Xid that caused it, so it also shows a fault from before the run.
    if action := recording.last("recovery_action"):
        severity, what, next_step = RECOVERY_ACTIONS.get(
            action, Symptom("critical", f"recovery action {action}", RESET)
        )
        yield Symptom(severity, f"the driver asks for {what}", next_step)
