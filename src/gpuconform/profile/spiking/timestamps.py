"""Vulkan's own clock, read around each launch by timestamp queries."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import wgpu

from gpuconform.workloads.spiking.engines import Buffer, State
from gpuconform.workloads.spiking.translate.program import Program
from gpuconform.workloads.spiking.vulkan import VulkanEngine

FEATURE = "timestamp-query"
LAUNCHES_PER_QUERY_SET = 1024
CALIBRATION_S = 0.1


@dataclass(frozen=True)
class _TimestampAdapter:
    """This wraps an adapter so that its devices take timestamps."""

    adapter: wgpu.GPUAdapter

    def __getattr__(self, name: str) -> Any:
        return getattr(self.adapter, name)

    def request_device_sync(self, **keywords: Any) -> wgpu.GPUDevice:
        return self.adapter.request_device_sync(required_features=[FEATURE], **keywords)


class TimestampEngine(VulkanEngine):
    def __init__(self, program: Program, state: State, lanes: int, adapter: wgpu.GPUAdapter) -> None:
        super().__init__(program, state, lanes, cast(wgpu.GPUAdapter, _TimestampAdapter(adapter)))

    def seconds_of(self, launches: Sequence[str]) -> list[float]:
        """Run the launches, each in a compute pass of its own, and return their times."""
        parts = (launches[at : at + LAUNCHES_PER_QUERY_SET] for at in range(0, len(launches), LAUNCHES_PER_QUERY_SET))
        stamps = np.concatenate([self._stamps(part) for part in parts])
        return [float(ticks) * self._tick_s for ticks in stamps[:, 1] - stamps[:, 0]]

    @functools.cached_property
    def _tick_s(self) -> float:
        """Measure the length of a tick: wgpu does not tell it, and vendors differ."""
        first, start = self._stamps([None])[0, 0], time.perf_counter()
        time.sleep(CALIBRATION_S)
        last, end = self._stamps([None])[0, 0], time.perf_counter()
        return (end - start) / int(last - first)

    def _stamps(self, launches: Sequence[str | None]) -> Buffer:
        """Return the ticks before and after each launch. None stands for an empty pass."""
        count, usage = 2 * len(launches), wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
        queries = self._device.create_query_set(type="timestamp", count=count)
        ticks = self._device.create_buffer(size=count * np.int64().nbytes, usage=usage)
        dispatches = {launch: self._dispatch(launch) for launch in set(launches) if launch}
        encoder = self._device.create_command_encoder()
        for number, launch in enumerate(launches):
            places = {"beginning_of_pass_write_index": 2 * number, "end_of_pass_write_index": 2 * number + 1}
            compute = encoder.begin_compute_pass(timestamp_writes={"query_set": queries, **places})
            if launch:
                pipeline, bindings, columns, rows = dispatches[launch]
                compute.set_pipeline(pipeline)
                compute.set_bind_group(0, bindings)
                compute.dispatch_workgroups(columns, rows)
            compute.end()
        encoder.resolve_query_set(queries, 0, count, ticks, 0)
        self._device.queue.submit([encoder.finish()])
        return np.frombuffer(self._device.queue.read_buffer(ticks), np.int64).reshape(-1, 2)
