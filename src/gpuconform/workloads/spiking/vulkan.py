"""Running a translated program through wgpu. Whatever wgpu refuses, it raises as a `wgpu.GPUError`."""

import functools
import itertools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import wgpu

from gpuconform.device.cuda import blocks_for
from gpuconform.workloads.spiking.engines import Buffer, Engine, State
from gpuconform.workloads.spiking.translate import wgsl
from gpuconform.workloads.spiking.translate.grid import THREADS, grid_of
from gpuconform.workloads.spiking.translate.program import Program

MAX_SPIKE_BLOCKS = 512
"""A stage over the spike list gets enough blocks to fill a large GPU. Vulkan reports no SM count."""

PARTS_PER_SOFTWARE_BLOCK = 256
"""A software driver pays for idle blocks, so each takes many parts, but Mesa ends a thread after 65,535 iterations."""


class DeviceLimitError(ValueError):
    """The state or the program needs more than the adapter allows."""


class _Dispatch(NamedTuple):
    pipeline: wgpu.GPUComputePipeline
    bindings: wgpu.GPUBindGroup
    columns: int
    rows: int


class VulkanEngine(Engine):
    """The Vulkan backend. A launch is compiled when it is first queued, once for all engines on an adapter."""

    def __init__(self, program: Program, state: State, lanes: int, adapter: wgpu.GPUAdapter) -> None:
        super().__init__(program, state, lanes)
        self.adapter, self._device = adapter, _device_of(adapter)
        self._limits = self._device.limits
        max_bytes = min(self._limits["max-storage-buffer-binding-size"], self._limits["max-buffer-size"])
        # Nothing empty can be bound.
        sizes = {name: max(self.counts[name], 1) * dtype.itemsize for name, dtype in self.dtypes.items()}
        for name, size in sizes.items():
            if size > max_bytes:
                raise DeviceLimitError(
                    f"buffer '{name}' takes {size:,} bytes, but {adapter.info['device']} binds at most "
                    f"{max_bytes:,} (max-storage-buffer-binding-size); take a smaller network"
                )
        usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
        self._buffers = {name: self._device.create_buffer(label=name, size=sizes[name], usage=usage) for name in sizes}
        self._dispatches: dict[str, _Dispatch] = {}
        self._recorded: dict[tuple[str, ...], wgpu.GPUCommandBuffer | None] = {}
        for name in self.dtypes:
            self.write(name, state[name])

    def run(self, launch: str) -> None:
        self._device.queue.submit([self._record((launch,))])

    def submit(self, launches: tuple[str, ...]) -> None:
        """A command buffer runs only once, so for launches that recur the next is recorded while the device is busy."""
        recurs = launches in self._recorded
        self._device.queue.submit([self._recorded.pop(launches, None) or self._record(launches)])
        self._recorded[launches] = self._record(launches) if recurs else None

    def wait(self) -> None:
        """Wait by reading a word, which also fails if the device was lost meanwhile."""
        self._device.queue.read_buffer(next(iter(self._buffers.values())), 0, 4)

    def read(self, name: str) -> Buffer:
        data = self._device.queue.read_buffer(self._buffers[name])
        return np.frombuffer(data, self.dtypes[name], self.counts[name])

    def read_many(self, names: Collection[str]) -> State:
        """Read in one round trip, since on a GPU that other processes share each trip waits for a time slice."""
        *starts, size = itertools.accumulate((self._buffers[name].size for name in names), initial=0)
        if not 0 < size <= self._limits["max-buffer-size"]:
            return super().read_many(names)
        staging = self._device.create_buffer(size=size, usage=wgpu.BufferUsage.COPY_DST | wgpu.BufferUsage.MAP_READ)
        encoder, offsets = self._device.create_command_encoder(), dict(zip(names, starts, strict=True))
        for name, start in offsets.items():
            encoder.copy_buffer_to_buffer(self._buffers[name], 0, staging, start, self._buffers[name].size)
        self._device.queue.submit([encoder.finish()])
        staging.map_sync(wgpu.MapMode.READ)
        data = staging.read_mapped()
        staging.destroy()
        return {name: np.frombuffer(data, self.dtypes[name], self.counts[name], at) for name, at in offsets.items()}

    def write(self, name: str, values: Buffer) -> None:
        words = np.ascontiguousarray(values, self.dtypes[name])
        if words.shape != (self.counts[name],):
            raise ValueError(f"buffer '{name}' has {self.counts[name]} elements, not the shape {words.shape}")
        if len(words):
            self._device.queue.write_buffer(self._buffers[name], 0, words.view(np.int32))

    def _record(self, launches: tuple[str, ...]) -> wgpu.GPUCommandBuffer:
        """Record one compute pass, in which wgpu lets each dispatch see what the earlier ones wrote."""
        dispatches = self._dispatches
        dispatches |= {launch: self._dispatch(launch) for launch in set(launches) - dispatches.keys()}
        encoder = self._device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for launch in launches:
            pipeline, bindings, columns, rows = dispatches[launch]
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, bindings)
            compute.dispatch_workgroups(columns, rows)
        compute.end()
        return encoder.finish()

    def _dispatch(self, name: str) -> _Dispatch:
        shader, launch = wgsl.emit_wgsl(self.program, name), self.program.launches[name]
        if len(shader.buffers) > (limit := self._limits["max-storage-buffers-per-shader-stage"]):
            raise DeviceLimitError(
                f"launch '{name}' uses {len(shader.buffers)} buffers, but {self.adapter.info['device']} binds at most "
                f"{limit} (max-storage-buffers-per-shader-stage)"
            )
        max_blocks = MAX_SPIKE_BLOCKS
        if self.adapter.info["adapter_type"] == "CPU":
            parts = max(self.counts[task.over] for task in launch.tasks) * blocks_for(self.lanes, THREADS)
            max_blocks = max(2, blocks_for(parts, PARTS_PER_SOFTWARE_BLOCK))
        blocks, stages = grid_of(launch, self.counts, self.lanes, max_blocks)
        grid = self._device.create_buffer_with_data(data=np.array(stages, np.int32), usage=wgpu.BufferUsage.UNIFORM)
        layout, pipeline = _compiled(self._device, shader)
        entries = [
            {"binding": binding, "resource": {"buffer": buffer, "offset": 0, "size": buffer.size}}
            for binding, buffer in enumerate([grid, *(self._buffers[used] for used in shader.buffers)])
        ]
        bindings = self._device.create_bind_group(layout=layout, entries=entries)
        rows = max(1, blocks_for(blocks, self._limits["max-compute-workgroups-per-dimension"]))
        return _Dispatch(pipeline, bindings, blocks_for(blocks, rows), rows)


@functools.cache
def _device_of(adapter: wgpu.GPUAdapter) -> wgpu.GPUDevice:
    """Open the device with the adapter's own limits. WebGPU's defaults allow only eight buffers, of 128 MiB."""
    return adapter.request_device_sync(required_limits=adapter.limits)


@functools.cache
def _compiled(device: wgpu.GPUDevice, shader: wgsl.Shader) -> tuple[wgpu.GPUBindGroupLayout, wgpu.GPUComputePipeline]:
    kinds = ["uniform", *("storage" if name in shader.written else "read-only-storage" for name in shader.buffers)]
    layout = device.create_bind_group_layout(
        entries=[
            {"binding": binding, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for binding, kind in enumerate(kinds)
        ]
    )
    return layout, device.create_compute_pipeline(
        layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
        compute={"module": device.create_shader_module(code=shader.text), "entry_point": wgsl.ENTRY_POINT},
    )
