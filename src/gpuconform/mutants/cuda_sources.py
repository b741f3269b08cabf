"""Faults in the CUDA sources. None takes an address out of bounds or lengthens a loop, so none can hang a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from unittest.mock import patch

from gpuconform.core.levels import Level
from gpuconform.device import cuda
from gpuconform.device.architectures import architecture_named
from gpuconform.device.cuda import Source, compile_cubin
from gpuconform.device.discovery import Device
from gpuconform.mutants.mutant import Kind, Mutant
from gpuconform.operators.subjects import only, registered

WORKLOADS = dict.fromkeys(("direct", "im2col", "fft", "winograd"), "conv") | dict.fromkeys(("gemv", "gemm"), "qgemm")
WORKLOADS |= dict.fromkeys(("ieee", "atomics", "mma"), "hardware") | {"spiking": "spiking"}
TUNED_SUBJECTS = {"direct_tiled": "direct.tiled", "winograd_tuned": "winograd4", "product": "im2col"}
"""The subject that runs each source, where their names differ."""


@dataclass(frozen=True)
class Mutation:
    """Replaces `old` with `new` in the source `kernel`.cu and in the headers that it includes."""

    kernel: str
    name: str
    kind: Kind
    old: str
    new: str

    def apply(self, source: Source) -> Source:
        if source.name != f"{self.kernel}.cu":
            return source
        return replace(source, text=source.text.replace(self.old, self.new))

    def is_run_on(self, device: Device) -> bool:
        """Says whether any test runs the changed code on this GPU."""
        architecture = architecture_named(device.architecture or "")
        if "WGMMA" in self.new:
            return architecture.has_wgmma
        if self.kernel == "gemm":
            return architecture.has_mma_k16
        return architecture.has_bf16 or "bf16" not in self.old

    @contextmanager
    def applied(self, device: Device) -> Iterator[None]:
        name = TUNED_SUBJECTS.get(self.kernel, self.kernel)
        subjects = [subject for subject in registered(None, device.kind) if subject.name == name]
        with (
            only(subjects) if subjects else nullcontext(),
            patch.object(cuda, "compile_cubin", lambda source, target: compile_cubin(self.apply(source), target)),
        ):
            cuda.clear_compiled_kernels()
            try:
                yield
            finally:
                cuda.clear_compiled_kernels()


MUTATIONS = (
    Mutation("direct", "barrier-missing", Kind.RACE, "    }\n    __syncthreads();\n  }\n", "    }\n  }\n"),
    Mutation(
        "direct", "bias-of-the-first-group", Kind.COMBINATION, "bias[first_filter + f]", "bias[first_in_group + f]"
    ),
    Mutation(
        "direct", "last-of-15-filters-unwritten", Kind.TAIL, "0 && f < filters)", "0 && f < filters - (filters == 15))"
    ),
    Mutation(
        "direct",
        "32-bit-byte-offset",
        Kind.OFFSET,
        "x[corner[p] + tap.offset]",
        "x[(corner[p] + tap.offset) & 0x3fffffff]",
    ),
    Mutation("direct_tiled", "last-share-lost", Kind.TAIL, "split_block <= last;", "split_block < last;"),
    Mutation(
        "direct_tiled",
        "channels-of-the-first-group",
        Kind.COMBINATION,
        "tile.group * group_channels + first_channel",
        "first_channel",
    ),
    Mutation(
        "winograd_tuned",
        "bias-of-the-first-group",
        Kind.COMBINATION,
        "bias[first_filter + f]",
        "bias[first_in_group + f]",
    ),
    Mutation("product", "bias-of-the-first-group", Kind.COMBINATION, "bias[in_all +", "bias[row +"),
    Mutation("im2col", "row-dilation-for-columns", Kind.COMBINATION, "j * s.dilation_x", "j * s.dilation_y"),
    Mutation("im2col", "16-bit-sample", Kind.GRID, "plane_of(x, s, sample,", "plane_of(x, s, sample & 0xffff,"),
    Mutation("winograd", "constant-one-bit-off", Kind.PRECISION, "0.5f * (a + c - b)", "0.50000006f * (a + c - b)"),
    Mutation("fft", "nan-lost", Kind.NAN, "= value + (bias", "= (value == value ? value : 0.0f) + (bias"),
    Mutation("gemv", "output-truncated", Kind.ROUNDING, "cvt.rn.f16.f32", "cvt.rz.f16.f32"),
    Mutation(
        "gemv", "9-bit-group", Kind.SCALES, "groups + group]);\n      zero", "groups + (group & 511)]);\n      zero"
    ),
    Mutation(
        "gemm",
        "warps-meet-in-fp16",
        Kind.ROUNDING,
        "partials[w][x_row][output];",
        "to_float(to_half(partials[w][x_row][output]));",
    ),
    Mutation("gemm", "zero-points-ignored", Kind.ZEROS, "ZEROS ? weights.zeros[t][g] : BOTH_MIDPOINT", "BOTH_MIDPOINT"),
    Mutation("gemm", "barrier-missing", Kind.RACE, "__syncthreads();", ""),
    Mutation(
        "spiking",
        "ring-add-not-atomic",
        Kind.RACE,
        "atomicAdd(&net_.rings_",
        "[](int* slot, int v) { *(volatile int*)slot += v; }(&net_.rings_",
    ),
    Mutation("spiking", "conversions-round-to-nearest", Kind.ROUNDING, "__float2int_rz", "__float2int_rn"),
    Mutation("ieee", "subnormals-flushed", Kind.PRECISION, "mul.rn.f32", "mul.rn.ftz.f32"),
    Mutation("ieee", "approximate-divide", Kind.PRECISION, "div.rn.f32", "div.full.f32"),
    Mutation("ieee", "conversion-truncates", Kind.ROUNDING, "cvt.rn.bf16.f32", "cvt.rz.bf16.f32"),
    Mutation(
        "atomics",
        "add-not-atomic",
        Kind.RACE,
        "return atomicAdd(cell, value);",
        "{ volatile Word* plain = cell; const Word old = *plain; *plain = old + value; return old; }",
    ),
    Mutation(
        "mma",
        "one-multiprocessor-flips-a-bit",
        Kind.CORRUPTION,
        "compare(sums[i]",
        "compare(sums[i] ^ unsigned(multiprocessor() == 7 && product == 5)",
    ),
    Mutation(
        "mma",
        "one-warp-flips-a-bit-in-fp8-wgmma",
        Kind.CORRUPTION,
        "compare(sums[i]",
        "compare(sums[i] ^ (WGMMA && FORMAT == AS_E4M3 && multiprocessor() == 7 && threadIdx.x == 70 && i == 61) << 10",
    ),
)


def _mutant_of(mutation: Mutation) -> Mutant:
    name = f"{mutation.kernel}.cu-{mutation.name}"
    if mutation.kernel in TUNED_SUBJECTS:
        return Mutant("conv", name, mutation.kind, mutation.applied, backend="cuda", keyword="probes")
    mutant = Mutant(
        WORKLOADS[mutation.kernel], name, mutation.kind, mutation.applied, backend="cuda", supports=mutation.is_run_on
    )
    return replace(mutant, level=Level.DEEP, keyword="offsets", alone=True) if mutation.kind is Kind.OFFSET else mutant


MUTANTS = list(map(_mutant_of, MUTATIONS))
