"""Measuring the times and the workspace of one subject on one layer. docs/kernels/profiling.md defines each."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from gpuconform.core.outcomes import CheckSkipped, NotApplicable
from gpuconform.device.discovery import Device
from gpuconform.device.errors import is_out_of_memory
from gpuconform.device.precision import fp32_precision
from gpuconform.kernels.conv import stages
from gpuconform.kernels.conv.algorithm import ConvAlgorithm
from gpuconform.measure.memory import LiveTensors
from gpuconform.measure.readings import ALLOCATOR, Timing
from gpuconform.measure.timer import Call, time_calls
from gpuconform.numerics.checks import within_bounds
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs
from gpuconform.operators.conv2d.problems import problem
from gpuconform.operators.subjects import Subject
from gpuconform.profile.conv import peers
from gpuconform.profile.conv.figures import Figures
from gpuconform.profile.host_clock import host_us

SEED = 0
TOTALS_PER_RUN = 3
CUTOFF_FACTOR, CUTOFF_MARGIN_US = 2, 1000
"""A forced algorithm this far behind the best on the host's clock cannot win, and would be slow to time."""


class WrongAnswer(Exception):
    """The output is outside its error bounds."""


class NotCapturable(Exception):
    """A graph capture failed. torch's allocator does not recover from that, so the process must end."""


class LayerTimer:
    """A layer timer checks a subject's answer and then times it. Each time is a median over `runs` runs."""

    def __init__(self, device: Device, runs: int) -> None:
        self._device, self._runs = device, runs

    def figures(self, subject: Subject, case: ConvCase) -> Figures:
        inputs = self._checked_inputs(subject, case)
        with subject.running():
            return self._figures(subject, inputs, self._timing(subject, functools.partial(subject.function, *inputs)))

    def fastest(self, subjects: Sequence[Subject], case: ConvCase) -> Figures:
        """Return the figures of the subject with the least device time, with its name as their `algorithm`."""
        rough_us = [self._rough_us(subject, case) for subject in subjects]
        if math.isinf(min(rough_us)):
            raise NotApplicable("no algorithm takes this layer")
        timed = []
        for subject, elapsed_us in zip(subjects, rough_us, strict=True):
            if elapsed_us <= CUTOFF_FACTOR * min(rough_us) + CUTOFF_MARGIN_US:
                inputs = self._checked_inputs(subject, case)
                timed.append((subject, inputs, self._timing(subject, functools.partial(subject.function, *inputs))))
        subject, inputs, timing = min(timed, key=lambda entry: entry[2].median_us)
        return replace(self._figures(subject, inputs, timing), algorithm=subject.name)

    def _checked_inputs(self, subject: Subject, case: ConvCase) -> ConvInputs:
        """Return operands in the peer's layout, on which the subject has just given a right answer."""
        inputs, reference = problem(subject, case, self._device, SEED)
        layout = peers.layout_of(peers.peer_of(subject, self._device))
        inputs = inputs._replace(x=inputs.x.to(memory_format=layout), weight=inputs.weight.to(memory_format=layout))
        for finding in within_bounds(subject.call(*inputs), reference, subject):
            if finding.failure:
                raise WrongAnswer(f"{finding.check}: {finding.failure}")
        return inputs

    def _rough_us(self, subject: Subject, case: ConvCase) -> float:
        try:
            inputs, _ = problem(subject, case, self._device, SEED)
            # The first call loads the kernels.
            return min(host_us(lambda: subject.function(*inputs), self._device) for _ in range(2))
        except (NotApplicable, RuntimeError) as error:
            if isinstance(error, NotApplicable) or is_out_of_memory(error):
                return math.inf
            raise

    def _figures(self, subject: Subject, inputs: ConvInputs, timing: Timing) -> Figures:
        ours = isinstance(subject.function, ConvAlgorithm)
        convolution_us, overhead_us = self._stages_us(subject, inputs, timing) if ours else (None, None)
        return Figures(
            convolution_us=convolution_us,
            overhead_us=overhead_us,
            device_us=timing.median_us,
            total_us=self._total_us(subject.function, inputs),
            # On the CPU only tensors can be counted, and a library's scratch memory is none.
            workspace_bytes=_workspace_bytes(subject.function, inputs) if ours or self._device.is_gpu else None,
            kernels=timing.kernels,
        )

    def _stages_us(self, subject: Subject, inputs: ConvInputs, timing: Timing) -> tuple[float | None, float | None]:
        with stages.recording() as steps:
            subject.function(*inputs)
        products, others = (
            [step.repeat for step in steps if step.stage is stage]
            for stage in (stages.ConvStage.CONVOLUTION, stages.ConvStage.OVERHEAD)
        )
        if not products:
            return None, None
        if not others:
            return timing.median_us, 0.0
        # A step that is repeated runs outside the algorithm, which had set this.
        with fp32_precision("ieee"):
            first, second = (self._timing(subject, _in_sequence(calls)).median_us for calls in (products, others))
        return first, second

    def _timing(self, subject: Subject, call: Call) -> Timing:
        """Return a timing whose samples are the medians of the runs."""
        with _capturing(subject, self._device):
            runs = [time_calls([call], self._device) for _ in range(self._runs)]
        return Timing(tuple(run.median_us for run in runs), kernels=runs[0].kernels)

    def _total_us(self, function: Callable[..., torch.Tensor], inputs: ConvInputs) -> float:
        device = self._device
        buffers = _host_buffers(inputs.case, inputs.x.dtype, device.is_gpu)
        x, weight, y = (
            _strided_like(tensor, buffer).copy_(tensor)
            for tensor, buffer in zip((inputs.x, inputs.weight, function(*inputs)), buffers, strict=True)
        )

        def round_trip() -> None:
            sent = inputs._replace(x=x.to(device.torch, copy=True), weight=weight.to(device.torch, copy=True))
            y.copy_(function(*sent))

        def sample_us() -> float:
            if device.is_gpu:
                torch.cuda.empty_cache()
            return host_us(round_trip, device)

        return statistics.median(sample_us() for _ in range(TOTALS_PER_RUN * self._runs))


@contextmanager
def _capturing(subject: Subject, device: Device) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if device.is_gpu and not isinstance(error, CheckSkipped):
            raise NotCapturable(f"{subject.id} in a CUDA graph: {type(error).__name__}: {error}") from error
        raise


def _in_sequence(calls: Sequence[Call]) -> Call:
    def run() -> None:
        for call in calls:
            call()

    return run


@functools.lru_cache(maxsize=1)
def _host_buffers(case: ConvCase, dtype: torch.dtype, pinned: bool) -> list[torch.Tensor]:
    """Return buffers for x, the weight and the output. All subjects share them, since pinning memory is slow."""
    shapes = case.x_shape, case.weight_shape, case.out_shape
    return [torch.empty(math.prod(shape), dtype=dtype, device="cpu", pin_memory=pinned) for shape in shapes]


def _strided_like(tensor: torch.Tensor, buffer: torch.Tensor) -> torch.Tensor:
    """View the buffer with the tensor's strides, so that a copy between the two transposes nothing."""
    return buffer.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())


def _workspace_bytes(function: Callable[..., torch.Tensor], inputs: ConvInputs) -> int:
    if inputs.x.is_cuda:
        # Not CudaMeter, which must begin before the process has a CUDA context.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        y = function(*inputs)
        peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    else:
        with LiveTensors() as meter:
            # The meter would take the first view of an operand that it had not seen made for a new tensor.
            counted = inputs.copy()
            before = meter.settled()[ALLOCATOR]
            y = function(*counted)
            peak = meter.peak()[ALLOCATOR]
    return max(int(peak - before) - y.nbytes, 0)
