"""Sampling GPUs in the background. Only these threads call NVML, and nobody waits for them beyond a deadline."""

import sys
import threading
import time
from collections.abc import Iterable
from dataclasses import replace

from gpuconform.health.recording import Recording
from gpuconform.health.sensors import Recorder, error_name

PERIOD_S = 2.0
TIMEOUT_S = 5.0

GpuKey = str | int
"""A GPU's UUID, name or NVML index, as `Recorder` takes it."""


class Sampler:
    """Samples each GPU in a thread of its own, so that one that hangs does not hide the others."""

    def __init__(self, period_s: float = PERIOD_S) -> None:
        self._period_s, self._ending = period_s, threading.Event()
        self._recordings: dict[GpuKey, Recording] = {}
        self._threads: dict[GpuKey, threading.Thread] = {}

    def add(self, keys: Iterable[GpuKey], workers_started: bool = False) -> None:
        """Start sampling these GPUs, and return once each has its first sample."""
        begun = {key: threading.Event() for key in keys if key not in self._recordings}
        for key, event in begun.items():
            self._recordings[key] = Recording()
            thread = threading.Thread(target=self._record, args=(key, event), name=f"health of {key}", daemon=True)
            try:
                thread.start()
                self._threads[key] = thread
            except RuntimeError as error:
                self._recordings[key].problem = error_name(error)
                event.set()
        deadline = time.monotonic() + TIMEOUT_S
        for key, event in begun.items():
            in_time = event.wait(max(0, deadline - time.monotonic()))
            # With torch loaded, this process may have a context of its own.
            self._recordings[key].before_ours = in_time and not workers_started and "torch" not in sys.modules

    def end(self) -> None:
        """Stop sampling, and return once each GPU has its last sample."""
        self._ending.set()
        deadline = time.monotonic() + TIMEOUT_S
        while self._threads:
            key, thread = self._threads.popitem()
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                self._recordings[key].problem = f"no answer in {TIMEOUT_S:g} s"

    def recordings(self) -> dict[GpuKey, Recording]:
        """Return copies of the recordings, which the threads cannot add to."""
        return {key: replace(one, samples=list(one.samples)) for key, one in self._recordings.items()}

    def _record(self, key: GpuKey, begun: threading.Event) -> None:
        recording = self._recordings[key]
        try:
            recorder = Recorder(key, recording)
            try:
                recorder.sample(everything=True)
                begun.set()
                while not self._ending.wait(self._period_s):
                    recorder.sample()
                recorder.sample(everything=True)
            finally:
                recorder.close()
        except Exception as error:
            recording.problem = error_name(error)
        finally:
            begun.set()
