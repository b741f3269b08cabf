"""The code that every reproducer holds a copy of. It may import only torch and the standard library."""

import base64
import platform
import traceback
import zlib
from typing import Any

import torch


class Reproducer:
    """Calls a function on stored operands, and holds its outputs against stored float64 values."""

    @staticmethod
    def tensor(dtype: torch.dtype, shape: tuple[int, ...], text: str) -> torch.Tensor:
        data = bytearray(zlib.decompress(base64.b64decode(text)))
        return torch.frombuffer(data, dtype=dtype).view(shape) if data else torch.empty(shape, dtype=dtype)

    @staticmethod
    def placed(
        values: torch.Tensor, stride: tuple[int, ...], offset: int, storage_bytes: int, device: str
    ) -> torch.Tensor:
        """Lay values out. The bytes between and around them read as NaN, unless those are gigabytes."""
        memory = torch.empty(storage_bytes + 8192, dtype=torch.uint8, device=device)
        if storage_bytes < 2**28:
            memory.fill_(1 if values.dtype == torch.bool else 0xFF)
        storage = memory.untyped_storage()[4096 : 4096 + storage_bytes]
        view = torch.empty(0, dtype=values.dtype, device=device).set_(storage, offset, values.shape, stride)
        once = tuple(slice(None if step else 1) for step in stride)
        view[once] = values[once].to(device)
        return view

    @staticmethod
    def instance(kind: type, attributes: dict[str, Any]) -> Any:
        made: Any = object.__new__(kind)
        vars(made).update(attributes)
        return made

    @classmethod
    def flattened(cls, result: Any) -> list[Any]:
        parts = [result[key] for key in sorted(result)] if isinstance(result, dict) else result
        if isinstance(parts, list | tuple):
            return [leaf for part in parts for leaf in cls.flattened(part)]
        return [] if result is None else [result]

    @classmethod
    def outputs(
        cls, call: Any, operands: dict[str, Any], variables: list[str], upstream: dict[str, str], writable: list[str]
    ) -> dict[str, Any]:
        leaves = [operands[name].requires_grad_() for name in variables]
        given = operands | {name: operands[name].clone() for name in writable if name in variables}
        found = cls.flattened(call(given))
        named = {"output" if len(found) == 1 else f"output {i}": one for i, one in enumerate(found)}
        named |= {f"new {name}": given[name] for name in writable}
        if upstream:
            ends, incoming = [named[name] for name in upstream], [operands[name] for name in upstream.values()]
            gradients = torch.autograd.grad(ends, leaves, incoming, materialize_grads=True)
            named |= {f"d{name}": gradient for name, gradient in zip(variables, gradients, strict=True)}
        if any(tensor.is_cuda for tensor in operands.values()):
            torch.cuda.synchronize()
        return named

    @staticmethod
    def problem(
        got: Any,
        dtype: torch.dtype,
        device: str,
        value: torch.Tensor,
        bound: torch.Tensor | None = None,
        variance: torch.Tensor | None = None,
        mean_square: float = 0.0,
        ignored: torch.Tensor | None = None,
    ) -> str | None:
        """Say what is wrong with an output. With no `bound`, it must be `value` rounded to nearest.

        Each error may be its bound plus half a unit in the last place. The squared errors beyond those of rounding
        `value`, each over its `variance`, may have a mean of `mean_square`.
        """
        form = (got.dtype, list(got.shape), got.device.type) if isinstance(got, torch.Tensor) else type(got).__name__
        if form != (expected := (dtype, list(value.shape), device)):
            return f"it is {form}, expected {expected}"
        got, nearest = got.detach().cpu().double(), value.to(dtype).double()
        right = (got == nearest) | (got.isnan() & nearest.isnan())
        right = right if ignored is None else right | ignored
        error, bad = (got - value).abs(), ~right
        if bound is not None:
            if dtype.is_floating_point:
                size = got.abs().clamp_min(torch.finfo(dtype).smallest_normal)
                bound = bound + size / torch.frexp(size).mantissa * (torch.finfo(dtype).eps / 4)
            bad &= ~(error <= bound)
        if bad.any():
            severity = (error if bound is None else error / bound).nan_to_num(torch.inf).where(bad, -1)
            worst = tuple(int(i) for i in torch.unravel_index(severity.argmax(), got.shape)) if got.dim() else ()
            return (
                f"{int(bad.sum())} of {bad.numel()} values are wrong. At {list(worst)}: got {float(got[worst]):.9g}, "
                f"expected {float(value[worst]):.9g}, error {float(error[worst]):.3g}"
            )
        if variance is not None:
            added = float(((error.square() - (nearest - value).square()) / variance).where(~right, 0).mean())
            if added > mean_square:
                return f"its RMS error is {(added / mean_square) ** 0.5:.3g} times the bound"
        return None

    @classmethod
    def run(
        cls,
        call: Any,
        operands: dict[str, dict[str, Any]],
        expected: dict[str, dict[str, Any]],
        variables: list[str],
        upstream: dict[str, str],
        writable: list[str],
        may_refuse: bool,
    ) -> int:
        """Print what happens, and return the exit code."""
        print(f"Python {platform.python_version()}, torch {torch.__version__}, {platform.platform()}")
        if any(operand["device"] == "cuda" for operand in operands.values()):
            print(f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}")
        placed = {name: cls.placed(**operand) for name, operand in operands.items()}
        for name, t in placed.items():
            print(f"{name}: {t.dtype} {list(t.shape)} on {t.device}, strides {t.stride()}, offset {t.storage_offset()}")
        try:
            outputs = cls.outputs(call, placed, variables, upstream, writable)
        except Exception as error:
            print(traceback.format_exc())
            refusal = isinstance(error, ValueError | TypeError | RuntimeError | AssertionError)
            refused = may_refuse and refusal and "CUDA" not in str(error)
            print("PASSED: this layout may be refused" if refused else f"FAILED: raised {type(error).__name__}")
            return int(not refused)
        problems = {name: cls.problem(outputs.get(name), **answer) for name, answer in expected.items()}
        for name in placed.keys() - writable:
            now, before = (t.detach().cpu().double() for t in (placed[name], operands[name]["values"]))
            if not torch.allclose(now, before, 0, 0, equal_nan=True):
                problems[name] = "the call changed this operand"
        failures = [f"FAILED: wrong {name}: {problem}" for name, problem in problems.items() if problem]
        print("\n".join(failures) or "PASSED")
        return int(bool(failures))
