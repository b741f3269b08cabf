"""Rules for what holds a GPU back: clocks, heat, power, its link, and sharing it."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from gpuconform.health.advice import CHECK_COOLING, CHECK_ON_HOST, Symptom, unreadable
from gpuconform.health.processes import IN_CONTAINER
from gpuconform.health.recording import Recording, Sample

MIN_SUSTAINED_SAMPLES = 3
BUSY_PERCENT = 50
IDLE_BYTES = 256 * 2**20
"""An idle GPU has no more memory in use than this, which is less than any CUDA context takes."""

ABSOLUTE_LIMITS_C = range(50, 151)
"""The limits that are temperatures. Newer cards may state a margin instead."""

CHECK_POWER = "Check the power supplies, their cables and the chassis's power policy, and read the BMC's log."
USE_IDLE_GPU = "Times and memory may be theirs in part. `nvidia-smi` on the host names them; run again on an idle GPU."

# A bit of nvmlClocksEventReasons, its name, the counters that rise while it is set, and whether it can be critical.
CLOCK_EVENTS = (
    (0x80, "the power brake", ("power_brake",), True, CHECK_POWER),
    (0x40, "hardware thermal slowdown", ("hardware_thermal",), True, CHECK_COOLING),
    (0x20, "software thermal slowdown", ("software_thermal", "thermal_violation"), False, CHECK_COOLING),
)
HARDWARE_SLOWDOWN, HARDWARE_SLOWDOWN_CAUSES = 0x08, 0xC0


def clocks(recording: Recording) -> Iterator[Symptom]:
    """Report throttling, except by the software power cap, which any large GEMM on a healthy card meets."""
    masks = recording.numbers("clock_events")
    for bit, name, counters, can_be_critical, next_step in CLOCK_EVENTS:
        if count := sum(bool(mask & bit) for mask in masks):
            critical = can_be_critical and _is_sustained(bool(mask & bit) for mask in masks)
            message = f"{name} held the clocks down in {count} of {len(masks)} samples"
            yield Symptom("critical" if critical else "warning", message, next_step)
        elif any(map(recording.rise, counters)):
            yield Symptom("warning", f"{name} held the clocks down between samples, by its counter", next_step)
    # NVML also sets this bit for a moment when the clocks change.
    if count := sum(mask & (HARDWARE_SLOWDOWN | HARDWARE_SLOWDOWN_CAUSES) == HARDWARE_SLOWDOWN for mask in masks):
        yield Symptom(
            "warning", f"hardware slowdown in {count} of {len(masks)} samples", f"{CHECK_POWER} {CHECK_COOLING}"
        )
    yield from unreadable(recording, "clock events", "clock_events")
    newer = "They need driver 575 or newer. The samples still show a slowdown that lasts."
    yield from unreadable(
        recording, "the counters of brief slowdowns", "power_brake", "hardware_thermal", next_step=newer
    )


def temperature(recording: Recording) -> Iterator[Symptom]:
    stated = {name: recording.last(f"{name}_limit_c") for name in ("slowdown", "operating")}
    limits = {name: limit for name, limit in stated.items() if limit is not None and limit in ABSOLUTE_LIMITS_C}
    if (hottest := max(recording.numbers("temperature_c"), default=None)) is not None:
        if name := next((name for name, limit in limits.items() if hottest >= limit), None):
            yield Symptom(
                "warning", f"reached {hottest} °C; the card's {name} limit is {limits[name]} °C", CHECK_COOLING
            )
        elif not limits:
            yield Symptom("unknown", f"reached {hottest} °C, but the card states no limit", CHECK_ON_HOST)
    yield from unreadable(recording, "the temperature", "temperature_c")


def power(recording: Recording) -> Iterator[Symptom]:
    default, lowest = recording.last("default_power_limit_mw"), min(recording.numbers("power_limit_mw"), default=None)
    if default and lowest is not None and lowest < default:
        message = f"the limit is {lowest / 1000:g} W, below the card's default of {default / 1000:g} W"
        yield Symptom("warning", message, f"If that is not meant: `nvidia-smi --power-limit={default / 1000:g}`.")
    yield from unreadable(recording, "the power limit", "power_limit_mw", "default_power_limit_mw")


def pcie(recording: Recording) -> Iterator[Symptom]:
    """Report a slow or narrow link under load. An idle link trains down to save power."""
    sensors = ("pcie_generation", "pcie_width", "pcie_max_generation", "pcie_max_width")
    yield from unreadable(recording, "the link", *sensors)
    # NVML's highest generation allows for the slot already. Its highest width may not.
    generation, card, slot = map(recording.last, ("pcie_max_generation", "pcie_max_width", "slot_width"))
    if not generation or not card:
        return
    width = min(card, slot or card)
    if width < card:
        yield Symptom("note", f"the slot has {width} lanes, and the card {card}", "A wider slot would copy faster.")

    def is_low(sample: Sample) -> bool:
        now = sample.get("pcie_generation"), sample.get("pcie_width")
        return any(
            isinstance(value, int) and value < best for value, best in zip(now, (generation, width), strict=True)
        )

    busy = [s for s in recording.samples if isinstance(load := s.get("busy_percent"), int) and load >= BUSY_PERCENT]
    low, full = [sample for sample in busy if is_low(sample)], f"Gen{generation} x{width}"
    if _is_sustained(map(is_low, busy)):
        step = "Reseat the card and its riser, and check the slot's settings in the firmware."
        doubt = "" if slot else " The slot's own width could not be read, and may be the cause."
        yield Symptom("warning", f"{_link(low[-1])} under load, where {full} is possible", step + doubt)
    elif len(low) == len(busy) and all(map(is_low, recording.samples)):
        message = f"{_link(recording.samples[-1])} of {full}, but not seen under load for long enough to judge"
        yield Symptom("unknown", message, "An idle link trains down. A full `gpuconform run` judges it under load.")


def processes(recording: Recording) -> Iterator[Symptom]:
    first = recording.samples[0] if recording.before_ours else {}
    if first.get("pids") and first.get("other_pids") == []:
        # These processes belong to the command that started this run, and so does the memory.
        first = {}
    pids, used = first.get("pids"), first.get("used_bytes")
    if others := sorted(set(recording.listed("other_pids"))):
        yield Symptom("warning", f"other processes used the GPU: {len(others)}, such as PID {others[0]}", USE_IDLE_GPU)
    elif isinstance(pids, list) and pids:
        yield Symptom("warning", f"other processes were on the GPU at the start: {len(pids)}", USE_IDLE_GPU)
    elif isinstance(used, int) and first.get("display_active") == 1:
        message = f"it drives a display, and {used // 2**20} MiB of its memory were in use at the start"
        yield Symptom("note", message, "If times are noisy, leave the desktop idle during the run.")
    elif isinstance(used, int) and used > IDLE_BYTES:
        yield Symptom("warning", f"others held {used // 2**20} MiB of its memory at the start", USE_IDLE_GPU)
    elif recording.errors("other_pids") == [IN_CONTAINER]:
        began = "the GPU was free at the start, but " if isinstance(used, int) else ""
        message = f"{began}in a container, others cannot be told from the suite's own"
        yield Symptom("unknown", message, "If times look odd, run `nvidia-smi` on the host meanwhile.")
    else:
        yield from unreadable(recording, "the list of processes", "other_pids")


def mig(recording: Recording) -> Iterator[Symptom]:
    if recording.is_instance:
        message = "this is a MIG instance; errors, clocks, heat, power and link are the whole card's"
        yield Symptom("note", message, "To accept the card itself, judge it with MIG off.")
    elif recording.last("mig_enabled") == 1:
        yield Symptom("note", "MIG is on, so CUDA can use only its instances", "`nvidia-smi -L` lists them.")
    # NotSupported is NVML's answer for a card that has no MIG.
    elif recording.errors("mig_enabled") != ["NotSupported"]:
        yield from unreadable(recording, "the MIG mode", "mig_enabled")


def _is_sustained(states: Iterable[bool]) -> bool:
    return any(state and len(list(same)) >= MIN_SUSTAINED_SAMPLES for state, same in groupby(states))


def _link(sample: Sample) -> str:
    return f"Gen{sample['pcie_generation']} x{sample['pcie_width']}"
