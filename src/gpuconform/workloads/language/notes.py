"""The lines at the end of a run that say which shapes a user's model gave, and what was cut."""

from collections.abc import Iterator

from gpuconform.core.outcomes import escaped
from gpuconform.workloads.language.cases import CONTEXT, TOKENS, fields_by_operator
from gpuconform.workloads.language.config import UserModel
from gpuconform.workloads.language.models import ModelShape


def summary(model: UserModel) -> str:
    shape = model.shape
    lines = [", ".join(_taken(shape)), *model.remarks, *_left_out(shape)]
    return "\n  ".join(map(escaped, [f"{model.path} is {shape.id}", *lines]))


def _taken(shape: ModelShape) -> Iterator[str]:
    yield f"hidden {shape.hidden}, intermediate {shape.intermediate}, vocabulary {shape.vocabulary}"
    yield f"{shape.heads} heads on {shape.key_heads} key heads of size {shape.head_size}"
    yield f"rotary {shape.rotary}{' interleaved' * shape.interleaved}" if shape.rotary else "no rotary embedding"
    if shape.window:
        yield f"window {shape.window}"
    if shape.cap:
        yield f"soft cap {shape.cap:g}"
    if shape.experts:
        yield f"{shape.experts} experts of {shape.expert_intermediate}"
    yield f"fp8 scales by {shape.scaling}"


def _left_out(shape: ModelShape) -> Iterator[str]:
    fields = fields_by_operator(shape)
    grouped = fields.get("grouped_gemm", {})
    sizes = {
        "key heads": (shape.key_heads, fields["paged_attention"]["heads"]),
        "outputs of a product": (shape.intermediate, fields["matmul"]["n"]),
        "experts": (shape.experts, grouped.get("experts", 0)),
        "outputs of an expert": (shape.expert_intermediate, grouped.get("n", 0)),
    }
    if cuts := [f"{taken} of {whole} {name}" for name, (whole, taken) in sizes.items() if taken < whole]:
        yield f"cut to {', '.join(cuts)}"
    lengths = {"varlen_attention": TOKENS, "paged_attention": CONTEXT}
    if short := [f"{name} ({length})" for name, length in lengths.items() if length <= (shape.window or 0)]:
        yield f"the window hides no key at the length of {' or '.join(short)}"
    if "scaled_gemm_mxfp4" not in fields:
        yield "no MXFP4 or NVFP4 product, since the hidden size is no multiple of 32"
