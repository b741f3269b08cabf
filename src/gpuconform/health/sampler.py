"""Sampling GPUs in the background. Only these threads call NVML, and nobody waits for them beyond a deadline."""

import sys
import threading
import time
from collections.abc import Iterable
from dataclasses import replace

from gpuconform.health.recording import Recording
from gpuconform.health.sensors import Recorder, name_of

PERIOD_S = 2.0
PATIENCE_S = 5.0

Key = str | int


class Sampler:
    """A thread for each GPU, so that one that hangs does not hide the others. Keys are those of `Recorder`."""

    def __init__(self, period_s: float = PERIOD_S) -> None:
        self._period_s, self._ending = period_s, threading.Event()
        self._recordings: dict[Key, Recording] = {}
        self._threads: dict[Key, threading.Thread] = {}

    def add(self, keys: Iterable[Key], workers_started: bool = False) -> None:
        """Returns once each has its first sample."""
        begun = {key: threading.Event() for key in keys if key not in self._recordings}
        for key, event in begun.items():
            self._recordings[key] = Recording()
            thread = threading.Thread(target=self._record, args=(key, event), name=f"health of {key}", daemon=True)
            try:
                thread.start()
                self._threads[key] = thread
            except RuntimeError as error:
                self._recordings[key].problem = name_of(error)
                event.set()
        deadline = time.monotonic() + PATIENCE_S
        for key, event in begun.items():
            in_time = event.wait(max(0, deadline - time.monotonic()))
            # With torch loaded, this process may have a context of its own.
            self._recordings[key].before_ours = in_time and not workers_started and "torch" not in sys.modules

    def end(self) -> None:
        """Returns once each has its last sample."""
        self._ending.set()
        deadline = time.monotonic() + PATIENCE_S
        while self._threads:
            key, thread = self._threads.popitem()
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                self._recordings[key].problem = f"no answer in {PATIENCE_S:g} s"

    def recordings(self) -> dict[Key, Recording]:
        """As they are now, whatever the threads go on to add."""
        return {key: replace(one, samples=list(one.samples)) for key, one in self._recordings.items()}

    def _record(self, key: Key, begun: threading.Event) -> None:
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
            recording.problem = name_of(error)
        finally:
            begun.set()
