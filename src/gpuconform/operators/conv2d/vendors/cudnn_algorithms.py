"""Each forward algorithm of cuDNN, forced. torch cannot name one, so this calls the library that torch has loaded."""

import ctypes
import functools
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

import torch

from gpuconform.core.outcomes import Inconclusive, NotApplicable
from gpuconform.numerics.arithmetic import Arithmetic, Fft, Winograd
from gpuconform.operators.conv2d.case import ConvCase, ConvInputs

LIBRARY = "libcudnn.so.9"
DATA_FLOAT, CROSS_CORRELATION, FMA_MATH = 0, 1, 3
NCHW, NHWC = 0, 1
BAD_PARAM, NOT_SUPPORTED = range(2000, 3000), range(3000, 4000)
MAX_INT = 2**31 - 1

SIGNATURES: dict[str, list[Any]] = {
    "cudnnCreate": [POINTER(c_void_p)],
    "cudnnSetStream": [c_void_p] * 2,
    **{f"cudnnCreate{kind}Descriptor": [POINTER(c_void_p)] for kind in ("Tensor", "Filter", "Convolution")},
    **{f"cudnnDestroy{kind}Descriptor": [c_void_p] for kind in ("Tensor", "Filter", "Convolution")},
    "cudnnSetTensor4dDescriptorEx": [c_void_p, *[c_int] * 9],
    "cudnnSetFilter4dDescriptor": [c_void_p, *[c_int] * 6],
    "cudnnSetConvolution2dDescriptor": [c_void_p, *[c_int] * 8],
    "cudnnSetConvolutionGroupCount": [c_void_p, c_int],
    "cudnnSetConvolutionMathType": [c_void_p, c_int],
    "cudnnGetConvolutionForwardWorkspaceSize": [*[c_void_p] * 5, c_int, POINTER(c_size_t)],
    "cudnnConvolutionForward": [*[c_void_p] * 7, c_int, c_void_p, c_size_t, *[c_void_p] * 3],
    "cudnnGetErrorString": [c_int],
}


class CudnnError(RuntimeError):
    """A call into cuDNN did not return success."""

    def __init__(self, function: str, status: int, status_name: str) -> None:
        super().__init__(f"{function} returned {status_name}")
        self.status = status


@dataclass(frozen=True)
class Layout:
    """The strides of the operands, in elements. A filter descriptor takes no strides, only one of two formats."""

    x_strides: tuple[int, ...]
    filter_format: int
    y_strides: tuple[int, ...]

    @classmethod
    def plain(cls, case: ConvCase) -> "Layout":
        return cls(dense_strides(case.x_shape, NCHW), NCHW, dense_strides(case.out_shape, NCHW))

    @classmethod
    def of(cls, inputs: ConvInputs) -> "Layout":
        """Describe the operands as they lie in memory. The output follows x, as in torch."""
        x_formats, filter_formats = _dense_formats(inputs.x), _dense_formats(inputs.weight)
        if not filter_formats:
            raise ValueError(f"cuDNN takes dense NCHW or NHWC filters, not strides {inputs.weight.stride()}")
        # An axis of length 1 makes a tensor dense in both formats, and cuDNN wants its operands to agree.
        shared = [form for form in x_formats if form in filter_formats]
        x_format = (shared or x_formats or [NCHW])[0]
        strides = dense_strides(inputs.x.shape, x_format) if x_formats else inputs.x.stride()
        if not x_formats and not all(0 < step <= MAX_INT for step in strides):
            raise ValueError(f"cuDNN takes positive 32-bit strides, and x has {strides}")
        return cls(strides, (shared or filter_formats)[0], dense_strides(inputs.case.out_shape, x_format))


@dataclass(frozen=True)
class Algorithm:
    """A convolution subject in strict fp32. `number` is its cudnnConvolutionFwdAlgo_t."""

    name: str
    number: int
    arithmetic: Arithmetic

    def __call__(self, *arguments: Any) -> torch.Tensor:
        inputs = ConvInputs(*arguments)
        require_fp32_on_one_gpu(inputs)
        x, weight, case, layout = inputs.x, inputs.weight, inputs.case, Layout.of(inputs)
        plain = Layout.plain(case)
        # ctypes would wrap a larger number without a word.
        if max(*plain.x_strides, *plain.y_strides, *case.x_shape, *case.weight_shape) > MAX_INT:
            raise NotApplicable("cuDNN's descriptors take 32-bit sizes and strides")
        with torch.cuda.device(x.device):
            handle = _handle(x.device.index)
            _call("cudnnSetStream", handle, torch.cuda.current_stream().cuda_stream)
            try:
                return inputs.add_bias(self._forward(handle, inputs, layout))
            except CudnnError as error:
                # cuDNN has one status for a geometry and for a layout that it lacks. The plain layout tells them apart.
                is_plain = layout == plain and not x.storage_offset() and not weight.storage_offset()
                if error.status in NOT_SUPPORTED if is_plain else not self._supports(handle, case):
                    raise NotApplicable(f"cuDNN's {self.name} algorithm does not support this geometry") from error
                if not is_plain and (error.status in NOT_SUPPORTED or error.status in BAD_PARAM):
                    raise ValueError(
                        f"cuDNN's {self.name} algorithm refuses x with strides {x.stride()} at offset "
                        f"{x.storage_offset()} and weight with {weight.stride()} at {weight.storage_offset()}: {error}"
                    ) from error
                raise

    def _forward(self, handle: c_void_p, inputs: ConvInputs, layout: Layout) -> torch.Tensor:
        with ExitStack() as stack:
            x_form, filter_form, convolution, y_form = forms = _describe(stack, inputs.case, layout)
            size_bytes = self._workspace_bytes(handle, forms)
            workspace = torch.empty(size_bytes, dtype=torch.uint8, device=inputs.x.device)
            y = inputs.x.new_empty_strided(inputs.case.out_shape, layout.y_strides)
            alpha, beta = c_float(1), c_float(0)
            operands = byref(alpha), x_form, inputs.x.data_ptr(), filter_form, inputs.weight.data_ptr()
            method = convolution, self.number, workspace.data_ptr(), size_bytes
            _call("cudnnConvolutionForward", handle, *operands, *method, byref(beta), y_form, y.data_ptr())
        return y

    def _workspace_bytes(self, handle: c_void_p, forms: Sequence[c_void_p]) -> int:
        size_bytes = c_size_t()
        _call("cudnnGetConvolutionForwardWorkspaceSize", handle, *forms, self.number, byref(size_bytes))
        return size_bytes.value

    def _supports(self, handle: c_void_p, case: ConvCase) -> bool:
        try:
            with ExitStack() as stack:
                self._workspace_bytes(handle, _describe(stack, case, Layout.plain(case)))
        except CudnnError as error:
            if error.status not in NOT_SUPPORTED:
                raise
            return False
        return True


ALGORITHMS = (
    Algorithm("implicit_gemm", 0, Arithmetic()),
    Algorithm("implicit_precomp_gemm", 1, Arithmetic()),
    Algorithm("gemm", 2, Arithmetic()),
    Algorithm("direct", 3, Arithmetic()),
    Algorithm("fft", 4, Arithmetic(transform=Fft())),
    Algorithm("fft_tiling", 5, Arithmetic(transform=Fft())),
    Algorithm("winograd", 6, Arithmetic(transform=Winograd(2, filter_size=3))),
    Algorithm("winograd_nonfused", 7, Arithmetic(transform=(Winograd(4, filter_size=3), Winograd(9, filter_size=5)))),
)


def require_fp32_on_one_gpu(inputs: ConvInputs) -> None:
    """Refuse another dtype or device, which a kernel that is handed bare addresses cannot notice."""
    for name, operand in (("x", inputs.x), ("weight", inputs.weight)):
        if operand.dtype != torch.float32 or not operand.is_cuda or operand.device != inputs.x.device:
            raise ValueError(f"{name} is {operand.dtype} on {operand.device}: give fp32 operands on one GPU")


def dense_strides(shape: Sequence[int], form: int) -> tuple[int, ...]:
    """Return the strides of a packed tensor in NCHW or NHWC format."""
    _, channels, height, width = shape
    sample = math.prod(shape[1:])
    return (sample, height * width, width, 1) if form == NCHW else (sample, 1, width * channels, channels)


def _dense_formats(tensor: torch.Tensor) -> list[int]:
    formats = ((NCHW, torch.contiguous_format), (NHWC, torch.channels_last))
    return [form for form, memory_format in formats if tensor.is_contiguous(memory_format=memory_format)]


def _describe(stack: ExitStack, case: ConvCase, layout: Layout) -> list[c_void_p]:
    """Descriptors of x, the filter, the convolution and y, which last as long as `stack`."""
    forms = []
    for kind in ("Tensor", "Filter", "Convolution", "Tensor"):
        forms.append(c_void_p())
        _call(f"cudnnCreate{kind}Descriptor", byref(forms[-1]))
        stack.callback(_call, f"cudnnDestroy{kind}Descriptor", forms[-1])
    x, weight, convolution, y = forms
    _call("cudnnSetTensor4dDescriptorEx", x, DATA_FLOAT, *case.x_shape, *layout.x_strides)
    _call("cudnnSetTensor4dDescriptorEx", y, DATA_FLOAT, *case.out_shape, *layout.y_strides)
    _call("cudnnSetFilter4dDescriptor", weight, DATA_FLOAT, layout.filter_format, *case.weight_shape)
    geometry = *case.padding, *case.stride, *case.dilation
    _call("cudnnSetConvolution2dDescriptor", convolution, *geometry, CROSS_CORRELATION, DATA_FLOAT)
    _call("cudnnSetConvolutionGroupCount", convolution, case.groups)
    _call("cudnnSetConvolutionMathType", convolution, FMA_MATH)
    return forms


def _call(function: str, *arguments: object) -> None:
    library = _library()
    if status := getattr(library, function)(*arguments):
        raise CudnnError(function, status, library.cudnnGetErrorString(status).decode())


@functools.cache
def _handle(device_index: int) -> c_void_p:
    """A handle belongs to the device that is current when it is made."""
    handle = c_void_p()
    _call("cudnnCreate", byref(handle))
    return handle


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        # Any other copy on the machine is not the one under test.
        library = ctypes.CDLL(LIBRARY, mode=os.RTLD_NOLOAD)
    except OSError as error:
        raise Inconclusive(f"torch has not loaded {LIBRARY}: install a build of torch with cuDNN 9") from error
    for function, argument_types in SIGNATURES.items():
        getattr(library, function).argtypes = argument_types
    library.cudnnGetErrorString.restype = c_char_p
    return library
