"""Confirms the faults of docs/reference/known-faults.md in language models' operators, each against float64.

python dev/benchmarks/library_faults.py [part of a name ...]

It needs a GPU, torch and the package at fault, and no gpuconform. Each fault runs in a process of its own.

An error is max|got - exact| / max|exact|. Each function is called for a control, and then with `faulty` set.
"""

import inspect
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn import functional

DEVICE, BF16 = "cuda", torch.bfloat16
E4M3, INT = torch.float8_e4m3fn, torch.int32
FAULTS, LARGE, ROOM = {}, set(), threading.Semaphore(3)


def fault(function):
    FAULTS[function.__name__] = function
    return function


def large(function):
    LARGE.add(function.__name__)
    return fault(function)


def error(got, exact):
    return float((got.detach().double() - exact.detach()).abs().max() / exact.detach().abs().max())


def normal(*shape, dtype=BF16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def ints(values, dtype=INT):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def scales(*shape):
    return torch.rand(shape, device=DEVICE) + 0.5


def gradient(function, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x)[0]


def rows_ending_in(last, count):
    """Return `count` rows of ones, of which the last are `last`."""
    x = last.new_ones(count, last.shape[1])
    x[-len(last) :] = last
    return x


def attend(q, k, v, visible=None):
    """Operands are [tokens, heads, size]. Returns the output and the log-sum-exp."""
    q, k, v = (t.double().transpose(0, 1) for t in (q, k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
    return (scores.softmax(-1) @ v).transpose(0, 1), scores.logsumexp(-1)


def block_problem(m, n, k):
    x, w, xs, ws = (
        normal(m, k, dtype=E4M3),
        normal(n, k, dtype=E4M3),
        scales(m, -(-k // 128)),
        scales(n // 128, -(-k // 128)),
    )
    wide = w.double() * ws.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, :k]
    return x, w, xs, ws, (x[-4:].double() * xs[-4:].repeat_interleave(128, 1)[:, :k]) @ wide.T


def liger_loss(logits, labels):
    from liger_kernel.ops import LigerCrossEntropyFunction

    return LigerCrossEntropyFunction.apply(logits, labels, None)[0]


@fault
def liger_cross_entropy_transposed_gradient(faulty):
    """contiguous() inside forward drops requires_grad, so the logits themselves come back as their gradient."""
    x, labels = normal(8, 4).T, ints([0, 1, 2, 3], torch.long)
    exact = gradient(lambda t: functional.cross_entropy(t, labels), x.double())
    return error(gradient(lambda t: liger_loss(t, labels), x if faulty else x.contiguous()), exact)


@fault
def liger_cross_entropy_masked_first_block(faulty):
    """The first 32,768 logits are -inf, so the running sum takes exp(-inf - -inf)."""
    x, labels = normal(1, 32_776), ints([32_770], torch.long)
    x[:, : 32_768 if faulty else 32_767] = -torch.inf
    return error(liger_loss(x, labels), functional.cross_entropy(x.double(), labels))


@fault
def liger_softmax_masked_first_block(faulty):
    from liger_kernel.ops import LigerSoftmaxFunction

    x = normal(1, 65_544)
    x[:, : 65_536 if faulty else 65_535] = -torch.inf
    return error(LigerSoftmaxFunction.apply(x), x.double().softmax(-1))


@fault
def liger_cross_entropy_large_offset(faulty):
    """It adds log(sum) to the maximum before it subtracts the label's logit. A row masked with -1e9 gives log 2."""
    x, labels = torch.full((1, 1000), -1e9 if faulty else -1.0, dtype=BF16, device=DEVICE), ints([3], torch.long)
    return error(liger_loss(x, labels), functional.cross_entropy(x.double(), labels))


@fault
def liger_cross_entropy_overwrites_saved_logits(faulty):
    """tanh saves its output, and autograd is not told that it has been overwritten."""
    x, labels = normal(4, 8), ints([0, 1, 2, 3], torch.long)
    exact = gradient(lambda t: functional.cross_entropy(t.tanh(), labels), x.double())
    return error(gradient(lambda t: liger_loss(t.tanh() if faulty else t.tanh().clone(), labels), x), exact)


@fault
def liger_swiglu_second_backward(faulty):
    from liger_kernel.ops import LigerSiLUMulFunction

    gate, up = normal(4, 16).requires_grad_(), normal(4, 16)
    y = LigerSiLUMulFunction.apply(gate.clone(), up.clone()).sum()
    for _ in range(2 if faulty else 1):
        (got,) = torch.autograd.grad(y, gate, retain_graph=True)
    return error(got, gradient(lambda t: (functional.silu(t) * up).sum(), gate.double()))


@fault
def conch_gemm_k_tail(faulty):
    """Neither operand is masked along k. The last row is left out, so that only the test's own memory is read."""
    from conch.ops.quantization.gemm import scaled_gemm

    k = 96 if faulty else 128
    x, w, xs, ws = normal(17, k, dtype=E4M3)[:16], normal(65, k, dtype=E4M3)[:64], scales(16, 1), scales(64, 1)
    return error(scaled_gemm(x, w.T, xs, ws, BF16, strict=True), x.double() @ w.double().T * xs * ws.T)


@fault
def conch_gemm_strided_scales(faulty):
    from conch.ops.quantization.gemm import scaled_gemm

    x, w, xs, ws = normal(16, 64, dtype=E4M3), normal(64, 64, dtype=E4M3), scales(16, 2)[:, :1], scales(64, 1)
    got = scaled_gemm(x, w.T, xs if faulty else xs.contiguous(), ws, BF16, strict=True)
    return error(got, x.double() @ w.double().T * xs * ws.T)


@fault
def conch_rope_strided_positions(faulty):
    from conch.ops.embedding.rotary_embedding import rotary_embedding

    x, cache, positions = normal(4, 16), normal(8, 16), ints(list(range(8)), torch.long)[::2]
    (a, b), (cos, sin) = x.double().chunk(2, 1), cache[positions].double().chunk(2, 1)
    got, _ = rotary_embedding(positions if faulty else positions.contiguous(), x.clone(), x.clone(), 16, cache)
    return error(got, torch.cat([a * cos - b * sin, b * cos + a * sin], 1))


@fault
def conch_paged_strided_query(faulty):
    """The stride of the query's last axis is neither used nor checked."""
    from conch.ops.attention.paged_attention import paged_attention

    q, k, v = normal(1, 2, 128)[..., ::2], normal(1, 16, 2, 64), normal(1, 16, 2, 64)
    got = paged_attention(q if faulty else q.contiguous(), k, v, ints([[0]]), ints([16]))
    return error(got, attend(q, k[0], v[0])[0])


@large
def conch_paged_pool_past_2_31(faulty):
    """page * stride is an int32. The pool ends a larger buffer, so that the wrapped offset reads zeros."""
    from conch.ops.attention.paged_attention import paged_attention

    page = 2**17 if faulty else 2**17 - 1
    pool = torch.zeros(2**18 + 1, 16, 8, 128, dtype=BF16, device=DEVICE)[2**17 :]
    pool[page], q = normal(16, 8, 128), normal(1, 8, 128)
    return error(paged_attention(q, pool, pool, ints([[page]]), ints([16])), attend(q, pool[page], pool[page])[0])


@fault
def conch_varlen_chunked_prefill(faulty):
    """Queries that follow a cached prefix are masked as if they were the first, though a lone query sees all keys."""
    from conch.ops.attention.varlen_attention import varlen_attention

    count = 2 if faulty else 1
    q, k, v = normal(count, 1, 64), normal(1, 16, 1, 64), normal(1, 16, 1, 64)
    got = varlen_attention(q, k, v, ints([0, count]), count, ints([16]), 16, ints([[0]]), causal=True, strict=True)
    visible = torch.ones(count, 16, dtype=torch.bool, device=DEVICE).tril(16 - count)
    return error(got, attend(q, k[0], v[0], visible)[0])


@fault
def conch_varlen_long_sum_stalls(faulty):
    """The running sums are in bf16 and stop growing after 256 pages. Equal weights, and a mean of 0.5, give 1."""
    from conch.ops.attention.varlen_attention import varlen_attention

    pages = 512 if faulty else 64
    q, k = torch.zeros(2, 1, 64, dtype=BF16, device=DEVICE), normal(pages, 16, 1, 64)
    v = torch.zeros_like(k)
    v[: pages // 2] = 1
    got = varlen_attention(q, k, v, ints([0, 2]), 2, ints([pages * 16]), pages * 16, ints([list(range(pages))]))
    return error(got, attend(q, k.flatten(0, 1), v.flatten(0, 1))[0])


@large
def conch_rms_norm_past_2_31(faulty):
    from conch.ops.normalization.rms_norm import rms_norm

    last, weight = normal(1, 4096), normal(4096)
    got = rms_norm(rows_ending_in(last, 2**19 + faulty), weight, 1e-6)[-1:]
    return error(got, functional.rms_norm(last.double(), (4096,), weight.double(), 1e-6))


@large
def conch_silu_and_mul_past_2_31(faulty):
    from conch.ops.activation.silu_and_mul import silu_and_mul

    last = normal(1, 32_768)
    gate, up = last.double().chunk(2, 1)
    return error(silu_and_mul(rows_ending_in(last, 2**16 + faulty))[-1:], functional.silu(gate) * up)


@large
def torchao_block_gemm_output_past_2_31(faulty):
    from torchao.kernel import blockwise_quantization as kernels

    kernel = inspect.getclosurevars(kernels._get_triton_impls().gemm._init_fn).nonlocals["blockwise_fp8_gemm_kernel"]
    kernel.configs = kernel.configs[-4:][:1]  # One of its own, to save compiling 48.
    x, w, xs, ws, exact = block_problem(2**14 + 4 * faulty, 2**17, 128)
    return error(kernels.blockwise_fp8_gemm(x, xs, w, ws)[-4:], exact)


@fault
def torchao_float8_zero_row(faulty):
    """A block of zeros gets a scale of 0, and 0 / 0 for its codes. The control's error is that of fp8."""
    from torchao.quantization import Float8Tensor, PerRow

    x = normal(2, 128)
    x[0] *= not faulty
    return error(Float8Tensor.from_hp(x, granularity=PerRow()).dequantize(), x.double())


@large
def torch_layer_norm_past_2_32(faulty):
    last = normal(1, 4096)
    got = functional.layer_norm(rows_ending_in(last, 2**20 + faulty), (4096,))[-1:]
    return error(got, functional.layer_norm(last.double(), (4096,)))


@large
def torch_rms_norm_past_2_32(faulty):
    last = normal(1, 4096)
    got = functional.rms_norm(rows_ending_in(last, 2**20 + faulty), (4096,), eps=1e-6)[-1:]
    return error(got, functional.rms_norm(last.double(), (4096,), eps=1e-6))


@fault
def torch_layer_norm_two_axes_many_rows(faulty):
    """Above 65,536 rows, the scratch for the weight's gradient is sized by the last normalized axis alone."""
    x, weight, bias = normal(65_536 + faulty, 2, 16), normal(2, 16), normal(2, 16).requires_grad_()
    upstream = normal(*x.shape)
    got = gradient(lambda w: (functional.layer_norm(x, (2, 16), w, bias) * upstream).sum(), weight)
    return error(got, (functional.layer_norm(x.double(), (2, 16)) * upstream).sum(0))


@fault
def torch_cross_entropy_fp16_mean_gradient(faulty):
    """The count of labels is kept in fp16, where 65,520 is infinite. The loss is scaled, as in mixed precision."""
    x = normal(65_520 if faulty else 65_504, 4, dtype=torch.float16)
    labels = torch.randint(4, (len(x),), device=DEVICE)
    got, exact = (gradient(lambda t: functional.cross_entropy(t, labels) * 1024, t) for t in (x, x.double()))
    return error(got, exact)


@large
def torch_cross_entropy_3d_gradient_past_2_31(faulty):
    x = torch.zeros(2**16 + faulty, 2**15, 1, dtype=BF16, device=DEVICE)
    labels = torch.zeros(len(x), 1, dtype=torch.long, device=DEVICE)
    got = gradient(lambda t: functional.cross_entropy(t, labels, reduction="sum"), x)[-1:]
    return error(got, gradient(lambda t: functional.cross_entropy(t, labels[-1:], reduction="sum"), x[-1:].double()))


@fault
def torch_scaled_mm_blocks_not_in_fours(faulty):
    """cuBLAS wants k / 128 scales padded to a multiple of 4, and _scaled_mm passes them on unpadded."""
    x, w, xs, ws, exact = block_problem(128, 256, 640 if faulty else 512)
    return error(torch._scaled_mm(x, w.T, xs.T.contiguous().T, ws.T, out_dtype=torch.bfloat16)[-4:], exact)


@fault
def torch_scaled_mm_ignores_scale_result(faulty):
    """Either convention for the scale, as a factor or a divisor, would pass. The control's error is that of fp8."""
    x, w, one = normal(16, 16, dtype=E4M3), normal(16, 16, dtype=E4M3), torch.ones((), device=DEVICE)
    scale = 4.0 if faulty else 1.0
    got = torch._scaled_mm(x, w.T, one, one, scale_result=one * scale, out_dtype=E4M3)
    return min(error(got, x.double() @ w.double().T * factor) for factor in (scale, 1 / scale))


@fault
def torch_varlen_drops_log_sum_gradient(faulty):
    """The log-sum-exp requires a gradient, and its backward pass ignores it."""
    from torch.nn.attention.varlen import AuxRequest, varlen_attn

    q, k, v, starts = normal(16, 1, 64), normal(16, 1, 64), normal(16, 1, 64), ints([0, 16])

    def loss(output, log_sum):
        return output.sum() + faulty * 16 * log_sum.sum()

    got = gradient(lambda t: loss(*varlen_attn(t, k, v, starts, starts, 16, 16, return_aux=AuxRequest(lse=True))), q)
    return error(got, gradient(lambda t: loss(*attend(t, k, v)), q.double()))


@fault
def torch_flex_short_grouped_queries(faulty):
    """Flex decoding finds no tile for 100 queries of two heads that share a key head, and raises."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    count = 100 if faulty else 64
    q, k, v = normal(count, 2, 64), normal(count, 1, 64), normal(count, 1, 64)
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, count, count, DEVICE)
    run = torch.compile(flex_attention, dynamic=False, options={"compile_threads": 1})
    got = run(*(t.transpose(0, 1)[None].contiguous() for t in (q, k, v)), block_mask=mask, enable_gqa=True)
    visible = torch.ones(count, count, dtype=torch.bool, device=DEVICE).tril()
    return error(got[0].transpose(0, 1), attend(q, k, v, visible)[0])


def off_by_one(t):
    return t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t)


@fault
def torch_varlen_misaligned_query(faulty):
    from torch.nn.attention.varlen import varlen_attn

    q, k, v, s = normal(64, 2, 64), normal(64, 2, 64), normal(64, 2, 64), ints([0, 64])
    return error(varlen_attn(off_by_one(q) if faulty else q, k, v, s, s, 64, 64), attend(q, k, v)[0])


@fault
def torch_varlen_misaligned_upstream(faulty):
    from torch.nn.attention.varlen import varlen_attn

    q, k, v, s, g = (
        normal(64, 2, 64).requires_grad_(),
        normal(64, 2, 64),
        normal(64, 2, 64),
        ints([0, 64]),
        normal(64, 2, 64),
    )
    (got,) = torch.autograd.grad(varlen_attn(q, k, v, s, s, 64, 64), q, off_by_one(g) if faulty else g)
    return error(got, torch.autograd.grad(attend(q, k, v)[0], q, g.double())[0].double())


@fault
def torch_varlen_grid_limit(faulty):
    from torch.nn.attention.varlen import varlen_attn

    n = 65537 if faulty else 65535
    q, k, v, s = normal(n, 1, 16), normal(n, 1, 16), normal(n, 1, 16), torch.arange(n + 1, device=DEVICE).int()
    return error(varlen_attn(q, k, v, s, s, 2, 2), v.double())


@fault
def torch_grouped_mm_strided_offsets(faulty):
    x, w = normal(64, 64), normal(2, 64, 64)
    ends = ints([16, 32, 64, 64])[::2]
    exact = torch.cat([x[:16].double() @ w[0].double().T, x[16:].double() @ w[1].double().T])
    return error(torch._grouped_mm(x, w.mT, offs=ends if faulty else ends.contiguous()), exact)


@fault
def torch_fast_accumulation_of_4096(faulty):
    """This is by design, and is what `Accumulator` declares. It returns the fraction of the sum that is lost."""
    x, w, one = normal(64, 4096).abs().to(E4M3), normal(64, 4096).abs().to(E4M3), torch.ones((), device=DEVICE)
    got = torch._scaled_mm(x, w.T, one, one, out_dtype=torch.float32, use_fast_accum=faulty)
    return float(1 - (got.double() / (x.double() @ w.double().T)).mean())


def misrounded_weight_gradients(norm, faulty):
    """Return the fraction of gradients that are not the exact ones rounded to bf16, in place of an error."""
    x, weight = normal(65_536 + faulty, 64), normal(64)
    upstream = normal(*x.shape)
    got = gradient(lambda w: (norm(x, [64], w, eps=1e-6) * upstream).sum(), weight)
    exact = gradient(lambda w: (norm(x.double(), [64], w, eps=1e-6) * upstream).sum(), weight.double())
    return float((got != exact.to(BF16)).float().mean())


@fault
def torch_rms_norm_weight_gradient_many_rows(faulty):
    return misrounded_weight_gradients(functional.rms_norm, faulty)


@fault
def torch_layer_norm_weight_gradient_many_rows(faulty):
    return misrounded_weight_gradients(functional.layer_norm, faulty)


def conch_varlen(q, k, v, starts, lengths, table):
    from conch.ops.attention.varlen_attention import varlen_attention

    return varlen_attention(q, k, v, starts, int(lengths.max()), lengths, int(lengths.max()), table, causal=False)


@fault
def conch_varlen_strided_query(faulty):
    q, k, v = normal(16, 2, 32)[..., ::2], normal(1, 16, 2, 16), normal(1, 16, 2, 16)
    return error(
        conch_varlen(q if faulty else q.contiguous(), k, v, ints([0, 16]), ints([16]), ints([[0]])),
        attend(q, k[0], v[0])[0],
    )


@fault
def conch_varlen_strided_starts(faulty):
    q, k, v, s = normal(16, 2, 16), normal(1, 16, 2, 16), normal(1, 16, 2, 16), ints([0, 8, 16, 16])[::2]
    return error(
        conch_varlen(q, k, v, s if faulty else s.contiguous(), ints([16]), ints([[0]])), attend(q, k[0], v[0])[0]
    )


@fault
def conch_varlen_grid_limit(faulty):
    n = 65537 if faulty else 65535
    q, k, v = normal(2 * n, 1, 16), normal(1, 16, 1, 16), normal(1, 16, 1, 16)
    starts = torch.arange(n + 1, device=DEVICE).int() * 2
    got = conch_varlen(q, k, v, starts, starts.diff(), starts.new_zeros(n, 1))
    return error(got, attend(q, k[0, :2], v[0, :2])[0])


@fault
def conch_paged_strided_table(faulty):
    from conch.ops.attention.paged_attention import paged_attention

    q, k, v, t = normal(1, 2, 16), normal(4, 16, 2, 16), normal(4, 16, 2, 16), ints([[0, 1, 2, 3]])[:, ::2]
    got = paged_attention(q, k, v, t if faulty else t.contiguous(), ints([32]))
    return error(got, attend(q, k[::2].flatten(0, 1), v[::2].flatten(0, 1))[0])


def run_here(name):
    print(f"{name:46}", end="", flush=True)
    for label, faulty in (("control", False), ("fault", True)):
        torch.manual_seed(0)
        try:
            result = f"{FAULTS[name](faulty):<9.3g}"
        except Exception as raised:
            result = f"{type(raised).__name__}: {' '.join(str(raised).split())[:170]}"
        print(f" {label} {result}", end="", flush=True)


def run_apart(name):
    """At most three of the large ones run at once: each takes up to 18 GB."""
    with ROOM if name in LARGE else threading.Lock():
        try:
            done = subprocess.run(
                [sys.executable, __file__, "--here", name], capture_output=True, text=True, timeout=70
            )
            line = done.stdout.strip() + (
                f" [{name}: exit {done.returncode}] {done.stderr[-200:]!r}" if done.returncode else ""
            )
        except subprocess.TimeoutExpired as late:
            line = f"{(late.stdout or name.encode()).decode()} [timed out]"
    print(line, flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        for name in sys.argv[2:]:
            run_here(name)
            print()
    else:
        names = [name for name in FAULTS if any(part in name for part in sys.argv[1:] or [""])]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(run_apart, sorted(names, key=lambda name: "flex" not in name)))
