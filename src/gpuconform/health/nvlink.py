"""Rules for NVLink: links that are down, and their error counters."""

from collections.abc import Iterable, Iterator

from gpuconform.device.nvml import NVLINK_INACTIVE
from gpuconform.health.advice import Symptom, unreadable
from gpuconform.health.recording import Recording
from gpuconform.results.record import Severity

WIRED_COUNTS = (4, 6, 8, 12)
"""So many of a GPU's 12 or 18 links may be active by design: with one to three bridges, on an A800 or H800, or in a
virtual machine that has only some GPUs of a board without switches."""

MIN_LINKS_TO_CONDEMN = 12
"""Cards with fewer links, such as GeForces, vary too much in how many they wire."""

CHECK_LINK = (
    "Drain the node, read `nvidia-smi nvlink -s` and `-e`, and reset the GPUs. "
    "If it recurs, have the bridge or the board reseated."
)
COMPARE = "None, if `nvidia-smi topo -m` shows what this machine should have."

# A link corrects other errors by itself, but it needs a recovery only after it has failed.
COUNTERS: dict[str, tuple[Severity, str]] = {
    "nvlink_recoveries": ("critical", "recoveries"),
    "nvlink_recovery_events": ("critical", "recoveries"),
    "nvlink_replays": ("warning", "replays"),
    "nvlink_flit_crc": ("warning", "CRC errors in flow control"),
    "nvlink_data_crc": ("warning", "CRC errors in data"),
    "nvlink_receive_errors": ("warning", "receive errors"),
    "nvlink_symbol_errors": ("warning", "symbol errors"),
}


def nvlink(recording: Recording) -> Iterator[Symptom]:
    # MIG turns NVLink off for its instances.
    if recording.is_instance or recording.last("mig_enabled") == 1:
        return
    if states := recording.lists("nvlink_states"):
        yield from _states(states[0], states[-1])
    yield from unreadable(recording, "the links' state", "nvlink_states")
    for sensor, (severity, name) in COUNTERS.items():
        if counts := recording.lists(sensor):
            pairs = enumerate(zip(counts[0], counts[-1], strict=False))
            if rises := {link: after - before for link, (before, after) in pairs if 0 <= before < after}:
                yield Symptom(severity, f"{name} rose by {sum(rises.values())} on {_links(rises)}", CHECK_LINK)
    # No generation has all the counters.
    supported = [
        sensor for sensor in COUNTERS if recording.errors(sensor) not in (["NotSupported"], ["InvalidArgument"])
    ]
    yield from unreadable(recording, "the links' error counts", *(supported or COUNTERS))


def _states(first: list[int], last: list[int]) -> Iterator[Symptom]:
    # Links come in pairs, and NVML may leave out a last one that is down.
    total = len(last) + (len(last) % 2 if len(last) > 1 else 0)
    up = _up(last)
    down = [link for link in range(total) if link not in up]
    if lost := sorted(_up(first) - up):
        yield Symptom("critical", f"{_links(lost)} went down during the run", CHECK_LINK)
    elif down and not up:
        yield Symptom("note", f"none of its {total} links is active, as with no bridge or no peer", COMPARE)
    elif down and total >= MIN_LINKS_TO_CONDEMN and len(up) in WIRED_COUNTS:
        yield Symptom("note", f"{len(up)} of its {total} links are active, as on cards that wire only some", COMPARE)
    elif down:
        severity: Severity = "critical" if total >= MIN_LINKS_TO_CONDEMN else "warning"
        yield Symptom(severity, f"only {len(up)} of its {total} links are active; down: {_links(down)}", CHECK_LINK)


def _up(states: list[int]) -> set[int]:
    return {link for link, state in enumerate(states) if state > NVLINK_INACTIVE}


def _links(numbers: Iterable[int]) -> str:
    words = list(map(str, numbers))
    return f"link{'s' * (len(words) > 1)} {', '.join(words)}"
