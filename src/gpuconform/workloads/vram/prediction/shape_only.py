"""Shape-only tensors: ordinary CPU tensors with a shape and a lifetime, but no memory or values.

torch's fake tensors will not do. transformers recognizes them and then builds masks that a real run leaves out, and
their results follow the CPU's kernels. Here the few small tensors that follow from the tokens alone are computed, so
that a branch on them goes as it really does, and other results are shaped by the meta kernels, which follow CUDA's.
"""

import contextlib
import functools
import mmap
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode

aten = torch.ops.aten
UNDECLARED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes, aten.set_}
UNINITIALIZED = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
MAX_TENSOR_BYTES = 2**42


class Unpredictable(Exception):
    """The model's memory does not follow from its configuration."""


class TensorTooLarge(Unpredictable):
    """No GPU could hold one of the tensors."""


class TensorLayout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class LayoutCache:
    """Caches the layouts of operations' results. Meta kernels are slow, and a model's layers repeat the same calls."""

    def __init__(self, as_cuda: bool) -> None:
        self._device = torch.device("meta" if as_cuda else "cpu")
        self._mode = contextlib.nullcontext() if as_cuda else FakeTensorMode()
        self._known: dict[object, Any] = {}

    def of(self, operation: OpOverload, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        key = operation, torch.get_default_dtype(), _key(arguments), (*keywords, *map(_key, keywords.values()))
        if (layouts := self._known.get(key)) is None:
            layouts = self._known[key] = self._infer(operation, arguments, keywords)
        return layouts

    def _infer(self, operation: OpOverload, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        # This meta kernel takes bf16 alone, where the real ones take any float.
        if operation is aten._grouped_mm.default and (dtype := arguments[0].dtype) != torch.bfloat16:
            narrow = (torch.empty_like(matrix, dtype=torch.bfloat16, device="meta") for matrix in arguments[:2])
            return self._infer(operation, (*narrow, *arguments[2:]), keywords)._replace(dtype=dtype)

        def stand_in(tensor: Tensor) -> Tensor:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self._device)

        with self._mode:
            keywords = {name: mapped(Tensor, stand_in, value) for name, value in keywords.items()}
            if any(argument.name == "device" for argument in operation._schema.arguments):
                keywords["device"] = self._device
            try:
                results = operation(*mapped(Tensor, stand_in, arguments), **keywords)
            except (RuntimeError, NotImplementedError) as error:
                if depends_on_values(operation):
                    raise reads_values(operation.overloadpacket.__name__) from error
                raise
        return mapped(Tensor, layout_of, results)


class ZeroPages:
    """The storage of all shape-only tensors: pages that are never written, and so take no memory."""

    def __init__(self) -> None:
        self._pages = mmap.mmap(-1, 1, mmap.MAP_PRIVATE, mmap.PROT_READ)

    def tensor(self, layout: TensorLayout) -> Tensor:
        if not (size := extent_bytes(layout)):
            return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype)
        if size > MAX_TENSOR_BYTES:
            raise TensorTooLarge(f"it makes a tensor of {size / 2**40:,.1f} TiB, and the limit is 4 TiB")
        if size > len(self._pages):
            self._pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        flat = torch.frombuffer(self._pages, dtype=layout.dtype, count=size // layout.dtype.itemsize)
        return flat.as_strided_(layout.shape, layout.strides)


@contextlib.contextmanager
def read_only_warning_ignored() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        yield


def reads_values(how: str) -> Unpredictable:
    return Unpredictable(
        f"its code reads weights or activations (with {how}), so its memory may depend on their values"
    )


@functools.cache
def depends_on_values(operation: OpOverload) -> bool:
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operation.tags))


def is_view(operation: OpOverload) -> bool:
    return operation.is_view or operation.overloadpacket in UNDECLARED_VIEWS or torch.Tag.inplace_view in operation.tags


def layout_of(tensor: Tensor) -> TensorLayout:
    return TensorLayout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


@functools.cache
def extent_bytes(layout: TensorLayout) -> int:
    last = sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
    return 0 if 0 in layout.shape else (last + 1) * layout.dtype.itemsize


def mapped(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to each `kind` within nested lists and tuples. torch's pytrees are several times slower."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list):
        return [mapped(kind, function, item) for item in value]
    return tuple(mapped(kind, function, item) for item in value) if isinstance(value, tuple) else value


def all_of(kind: type, value: Any) -> list[Any]:
    if isinstance(value, kind):
        return [value]
    found = []
    for item in value if isinstance(value, (list, tuple)) else ():
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += all_of(kind, item)
    return found


def _key(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_key, value)) if isinstance(value, (list, tuple)) else (type(value), value)
