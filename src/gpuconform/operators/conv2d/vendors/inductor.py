"""Inductor's Triton convolution template with each of its tiles forced, where autotuning would run only the fastest.

A graph of one convolution goes to Inductor without Dynamo, which leaves no guard or recompile limit to fall back on
eager. Inductor still does to a tile and to the operands what it does in any model: it shrinks a block that is larger
than the problem, may use fewer warps, and copies operands to the layout that it prefers.
"""

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from gpuconform.core.outcomes import NotApplicable
from gpuconform.operators.conv2d.case import ConvInputs
from gpuconform.operators.conv2d.vendors.cudnn_algorithms import require_fp32_on_one_gpu

Compiled = Callable[[torch.Tensor, torch.Tensor], Sequence[torch.Tensor]]

ALIGNMENT_BYTES = 16
OPTIONS = {
    # The key of a cached graph does not hold the tile. That of a cached Triton kernel does, so that cache stays on.
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "compile_threads": 1,
    "max_autotune": False,
    "max_autotune_gemm": False,
    "max_autotune_conv_backends": "TRITON",
    "coordinate_descent_tuning": False,
    "triton.autotune_pointwise": False,
    "conv_1x1_as_mm": False,
    "pattern_matcher": False,
    # The kernel stays the one that autotuning would have timed, and the copies around it serve every tile.
    "epilogue_fusion": False,
    "prologue_fusion": False,
}

_compiled: dict[tuple[object, ...], Compiled | str] = {}
"""This maps a tile and a layout of the operands to the compiled graph, or to the reason that there is none."""


@dataclass(frozen=True)
class Tile:
    """A convolution subject in strict fp32. M counts output pixels, N filters and K input channels."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int

    @property
    def name(self) -> str:
        return f"m{self.block_m}n{self.block_n}k{self.block_k}w{self.warps}s{self.stages}"

    def __call__(self, *arguments: Any) -> torch.Tensor:
        x, weight, bias, stride, padding, dilation, groups = arguments
        if tuple(dilation) != (1, 1):
            raise NotApplicable("Inductor's convolution template has no dilation")
        inputs = ConvInputs(x.detach(), weight.detach(), bias, stride, padding, dilation, groups)
        require_fp32_on_one_gpu(inputs)
        layouts = [(t.shape, t.stride(), t.data_ptr() % ALIGNMENT_BYTES) for t in (x, weight)]
        key = (self, x.device, *layouts, *stride, *padding, groups)
        with torch.cuda.device(x.device), torch.no_grad():
            if key not in _compiled:
                try:
                    _compiled[key] = self.compile(inputs)
                except NotApplicable as reason:
                    _compiled[key] = str(reason)
            compiled = _compiled[key]
            if isinstance(compiled, str):
                raise NotApplicable(compiled)
            return inputs.add_bias(compiled(inputs.x, inputs.weight)[0])

    def compile(self, inputs: ConvInputs) -> Compiled:
        """The convolution without its bias, for operands that lie as these do."""
        inductor = importlib.import_module("torch._inductor")
        with self.forced() as chosen:
            try:
                compiled: Compiled = inductor.compile(_graph(inputs), [inputs.x, inputs.weight], dict(OPTIONS))
            except Exception as error:
                # Inductor wraps whatever is raised inside it, and keeps only the text of Triton's OutOfResources.
                if chosen == [0]:
                    raise NotApplicable("Inductor does not offer this tile for this geometry") from error
                if "out of resource" in str(error):
                    raise NotApplicable("the tile needs more shared memory than this GPU has") from error
                raise
        if chosen != [1]:
            raise NotApplicable("Inductor did not lower the convolution to its template")
        return compiled

    @contextmanager
    def forced(self) -> Iterator[list[int]]:
        """Leave Inductor this tile alone to pick. Yields the number of candidates of each convolution it lowers."""
        from unittest.mock import patch

        lowering = importlib.import_module("torch._inductor.kernel.conv")
        template_caller = importlib.import_module("torch._inductor.select_algorithm").TritonTemplateCaller
        heuristics = importlib.import_module("torch._inductor.choices").InductorChoices
        fit_to_shape = functools.partial(_offered(), configs=[_configs()[self]])
        select, append = lowering.autotune_select_algorithm, lowering.conv2d_template.maybe_append_choice
        chosen: list[int] = []

        def select_template(name: str, choices: list[Any], *arguments: Any, **keywords: Any) -> Any:
            templates = [choice for choice in choices if isinstance(choice, template_caller)]
            chosen.append(len(templates))
            return select(name, templates, *arguments, **keywords)

        # The template follows torch.backends.cudnn.fp32_precision, which `fp32_precision` does not set.
        def append_strict(choices: list[Any], **keywords: Any) -> Any:
            return append(choices, **{**keywords, "ALLOW_TF32": False})

        with (
            patch.object(heuristics, "get_conv_configs", lambda *_: fit_to_shape),
            # Switching max_autotune on would also turn 1 × 1 filters into matrix products, and shut out small GPUs.
            patch.object(lowering, "use_triton_template", lambda *_, **__: True),
            patch.object(lowering, "autotune_select_algorithm", select_template),
            patch.object(lowering.conv2d_template, "maybe_append_choice", append_strict),
            importlib.import_module("torch._functorch.config").patch(enable_autograd_cache=False),
        ):
            yield chosen


def tiles() -> list[Tile]:
    """The tiles that the installed torch autotunes among on a GPU. This imports Inductor, which takes seconds."""
    return list(_configs())


@functools.cache
def _offered() -> Any:
    """Inductor's function from a problem's sizes to its candidates: a partial with the tiles bound as `configs`."""
    return importlib.import_module("torch._inductor.choices").InductorChoices().get_conv_configs("cuda")


def _configs() -> dict[Tile, Any]:
    configs = _offered().keywords["configs"]
    return {Tile(c.block_m, c.block_n, c.block_k, c.num_warps, c.num_stages): c for c in configs}


def _graph(inputs: ConvInputs) -> torch.fx.GraphModule:
    graph = torch.fx.Graph()
    operands = graph.placeholder("x"), graph.placeholder("weight"), None
    geometry = list(inputs.stride), list(inputs.padding), list(inputs.dilation), False, [0, 0], inputs.groups
    graph.output((graph.call_function(torch.ops.aten.convolution.default, (*operands, *geometry)),))
    return torch.fx.GraphModule(torch.nn.Module(), graph)
