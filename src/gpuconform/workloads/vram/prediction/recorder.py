"""Records what a program would allocate, while it runs on shape-only tensors."""

import functools
import math
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.nn.modules import module as modules
from torch.utils._python_dispatch import TorchDispatchMode

from gpuconform.workloads.vram.prediction import shape_only
from gpuconform.workloads.vram.prediction.dispatch import dispatched_as_on
from gpuconform.workloads.vram.prediction.scratch import allocated, scratch_bytes, workspaces
from gpuconform.workloads.vram.prediction.shape_only import TensorLayout, all_of, mapped
from gpuconform.workloads.vram.prediction.target_gpu import TargetGpu
from gpuconform.workloads.vram.prediction.trace import GATHERED, SCRATCH, WORKSPACE, Allocation, Event, Release

aten = torch.ops.aten
MAX_EVENTS = 4_000_000
"""A hundred layers make 60,000 in training. Layers that loop over their tokens make many more."""


@dataclass(slots=True)
class _Storage:
    """A tensor's storage. It has no `allocation` if it is empty, or if a real run would keep it on the host."""

    allocation: Allocation | None
    has_values: bool
    watcher: object
    is_emptied: bool = False


class _Kind(NamedTuple):
    """What is asked of an operation at every call, and is slow to look up."""

    namespace: str
    name: str
    is_view: bool
    is_mutable: bool


@functools.cache
def _kind_of(operation: OpOverload) -> _Kind:
    name = operation.overloadpacket.__name__
    return _Kind(operation.namespace, name, shape_only.is_view(operation), operation._schema.is_mutable)


class AllocationRecorder(TorchDispatchMode):
    """Records allocations as on `gpu`, or for None as on the CPU. Only small results of known operands get values."""

    def __init__(self, gpu: TargetGpu | None, computed_elements: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.events: list[Event] = []
        self._chip, self._computed_elements = gpu, computed_elements
        self._layout_cache, self._zero_pages = _layout_cache(as_cuda=gpu is not None), shape_only.ZeroPages()
        self._storages: dict[int, _Storage] = {}
        self._workspaces: set[object] = set()
        self._names: dict[torch.nn.Module, str] = {}
        self._module_stack: list[str] = [""]
        self._gradient_sum: tuple[_Storage, _Storage] | None = None
        self._streams: dict[object, int] = {torch.cpu.current_stream(): 0}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and torch's guard against that costs a tenth of the time."""
        return False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """While this is active, torch is changed for the whole process."""
        with ExitStack() as stack:
            if self._chip:
                stack.enter_context(dispatched_as_on(self._chip))
            stack.enter_context(shape_only.read_only_warning_ignored())
            stack.enter_context(modules.register_module_forward_pre_hook(self._enter))
            # Checkpointing ends a recomputation early, with an exception.
            stack.enter_context(modules.register_module_forward_hook(self._leave, always_call=True))
            # FSDP frees and restores the gathered weights by resizing their storage.
            stack.enter_context(patch.object(UntypedStorage, "resize_", functools.partialmethod(_resize, self)))
            stack.enter_context(patch.object(UntypedStorage, "size", functools.partialmethod(_size, self)))
            for name in ("tolist", "numpy"):
                stack.enter_context(patch.object(Tensor, name, self._reader(name)))
            stack.enter_context(self)
            yield

    @contextmanager
    def without_temporaries(self) -> Iterator[None]:
        """Leaves out all that is both allocated and released meanwhile."""
        start = len(self.events)
        yield
        events = self.events[start:]
        brief = {event.allocation for event in events if isinstance(event, Release)}.intersection(events)
        self.events[start:] = [
            one for one in events if (one.allocation if isinstance(one, Release) else one) not in brief
        ]

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(one.__name__ == "DTensor" for one in types):
            if not _kind_of(func).name.startswith("_foreach_"):
                # It comes back as operations on the local shards.
                return NotImplemented
            # For an optimizer's lists, DTensor's own way to the shards takes a time that is quadratic in their length.
            args = mapped(Tensor, lambda tensor: getattr(tensor, "_local_tensor", tensor), args)
        kwargs, self._gradient_sum = kwargs or {}, None
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            # DTensor finds its results' shapes with fake tensors.
            return func(*args, **kwargs)
        kind = _kind_of(func)
        if kind.namespace == "c10d":
            # A collective allocates nothing, and the fake ones would write to their operands.
            return func(*mapped(Tensor, lambda tensor: torch.empty(0, dtype=tensor.dtype), args), **kwargs)
        if (kind.namespace, kind.name) == ("fsdp", "all_gather_copy_in"):
            # Its schema does not say that it returns this rank's part of an operand, and that operand.
            return args[1][: args[3]], args[1]
        if len(self.events) > MAX_EVENTS:
            raise shape_only.Unpredictable(f"it allocates and frees more than {MAX_EVENTS:,} times, which is the limit")
        if func is aten.lift_fresh.default:
            # Of all that comes from Python's numbers, the scalars are an optimizer's, which keeps them on the host.
            self._hold(args[0], func, has_values=True, on_host=self._chip is not None and args[0].dim() == 0)
        if kind.is_view:
            return func(*args, **kwargs)
        operands = all_of(Tensor, (*args, *kwargs.values()))
        has_values = all(map(self._has_values, operands))
        if kind.is_mutable:
            return func(*args, **kwargs) if has_values else self._skip_in_place(func, args, kwargs)
        if has_values and shape_only.depends_on_values(func):
            results = func(*args, **kwargs)
        else:
            layouts = self._layout_cache.of(func, args, kwargs)
            has_values = has_values and self._is_computed(func, layouts)
            results = func(*args, **kwargs) if has_values else mapped(TensorLayout, self._zero_pages.tensor, layouts)
        of_weights = func is aten._to_copy.default and _is_weight(args[0])
        tensors = all_of(Tensor, results)
        for result in allocated(kind.name, args, tensors) if self._chip else tensors:
            self._hold(result, func, has_values, of_weights=of_weights)
        if self._chip:
            self._run_kernel(self._chip, func, args, results)
        return results

    def _is_computed(self, operation: OpOverload, layouts: Any) -> bool:
        """Empty floating-point tensors are never computed, however small: a model's parameters begin as those."""
        return all(
            math.prod(layout.shape) <= self._computed_elements
            and not (operation.overloadpacket in shape_only.UNINITIALIZED and layout.dtype.is_floating_point)
            for layout in all_of(TensorLayout, layouts)
        )

    def _skip_in_place(self, operation: OpOverload, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Skips an in-place operation. The tensors that it would have written have no values from now on."""
        given = dict(zip((one.name for one in operation._schema.arguments), arguments, strict=False)) | keywords
        written = [given[one.name] for one in operation._schema.arguments if one.alias_info and one.alias_info.is_write]
        # A gradient scaler is told that nothing overflowed.
        if operation is not aten._amp_foreach_non_finite_check_and_unscale_.default:
            for tensor in all_of(Tensor, written):
                if storage := self._storage_of(tensor):
                    storage.has_values = False
        count = len(operation._schema.returns)
        return written[0] if count == 1 else tuple(written[:count]) or None

    def _run_kernel(self, gpu: TargetGpu, operation: OpOverload, arguments: tuple[Any, ...], results: Any) -> None:
        name, backward = _kind_of(operation).name, torch._C._current_graph_task_id() != -1
        # The backward pass has a thread of its own, and each thread its workspaces.
        for library, size in workspaces(gpu, name, arguments).items():
            if (library, backward) not in self._workspaces:
                self._workspaces.add((library, backward))
                self.events.append(Allocation(size, f"{library} {WORKSPACE}"))
        if sizes := scratch_bytes(gpu, name, arguments):
            scratch = [Allocation(size, f"{SCRATCH} of {name}", self._module_stack[-1]) for size in sizes if size]
            self.events += [*scratch, *map(Release, scratch)]
        if backward and operation is aten.add.Tensor and _can_add_in_place(arguments[0], results):
            old, new = self._storage_of(arguments[0]), self._storage_of(results)
            self._gradient_sum = (old, new) if old and new else None

    def _hold(
        self, tensor: Tensor, operation: OpOverload, has_values: bool, of_weights: bool = False, on_host: bool = False
    ) -> None:
        if id(memory := tensor.untyped_storage()) in self._storages:
            return
        allocation = None
        if memory.nbytes() and not on_host:
            name, shape = _kind_of(operation).name, tuple(tensor.shape)
            module, stream = self._module_stack[-1], self._stream()
            allocation = Allocation(memory.nbytes(), name, module, shape, tensor.dtype, of_weights, stream)
            self.events.append(allocation)
        watcher = weakref.ref(memory, functools.partial(self._release, id(memory)))
        self._storages[id(memory)] = _Storage(allocation, has_values or not memory.nbytes(), watcher)

    def _stream(self) -> int:
        return self._streams.setdefault(torch.cpu.current_stream(), len(self._streams))

    def _release(self, key: int, watcher: object) -> None:
        storage = self._storages.pop(key)
        if (
            self._gradient_sum
            and storage is self._gradient_sum[0]
            and (new := self._gradient_sum[1].allocation) in self.events[-3:]
        ):
            # Autograd adds to a gradient in place if nothing else holds it, but never under a dispatch mode.
            del self.events[self.events.index(new, -3)]
            self._gradient_sum[1].allocation, self._gradient_sum = storage.allocation, None
        elif storage.allocation:
            self.events.append(Release(storage.allocation))

    def _storage_of(self, tensor: Tensor) -> _Storage | None:
        return self._storages.get(id(tensor.untyped_storage()))

    def _has_values(self, tensor: Tensor) -> bool:
        return (storage := self._storage_of(tensor)) is None or storage.has_values

    def _reader(self, name: str) -> Any:
        """These methods go to a tensor's memory without passing the dispatcher."""
        method = getattr(Tensor, name)

        def read(tensor: Tensor, **keywords: Any) -> Any:
            if not self._has_values(tensor):
                raise shape_only.reads_values(name)
            return method(tensor, **keywords)

        return read

    def _enter(self, module: torch.nn.Module, inputs: object) -> None:
        if module not in self._names:
            self._names |= {inner: name for name, inner in module.named_modules(prefix=self._module_stack[-1])}
        # A module that layers share has the first one's name, so it goes by its caller's.
        name, caller = self._names[module], self._module_stack[-1]
        self._module_stack.append(name if name.startswith(caller) else caller)

    def _leave(self, module: torch.nn.Module, inputs: object, output: object) -> None:
        self._module_stack.pop()


_layout_cache = functools.cache(shape_only.LayoutCache)


def _resize(memory: UntypedStorage, recorder: AllocationRecorder, size_bytes: int) -> UntypedStorage:
    storage = recorder._storages[id(memory)]
    if storage.allocation:
        recorder.events.append(Release(storage.allocation))
    storage.allocation, storage.is_emptied = None, not size_bytes
    if size_bytes:
        storage.allocation = Allocation(size_bytes, GATHERED, recorder._module_stack[-1], stream=recorder._stream())
        recorder.events.append(storage.allocation)
    return memory


def _size(memory: UntypedStorage, recorder: AllocationRecorder) -> int:
    return 0 if (storage := recorder._storages.get(id(memory))) and storage.is_emptied else memory.nbytes()


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)


def _can_add_in_place(old: Tensor, total: Tensor) -> bool:
    return not old._is_view() and shape_only.layout_of(old) == shape_only.layout_of(total)
