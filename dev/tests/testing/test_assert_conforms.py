"""`assert_conforms`, on what authors really pass to it."""

import pytest
import torch
from torch.nn import functional

import gpuconform
from gpuconform import assert_conforms
from gpuconform.device import torch_state
from gpuconform.operators.subjects import only


def normal(*shape, dtype=torch.bfloat16, grad=False):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(dtype).requires_grad_(grad)


def norm(x, weight=None, eps=1e-6):
    h = x.float()
    h = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)
    return (h if weight is None else h * weight.float()).to(x.dtype)


def add_in_place(x, y):
    x.add_(y)


def spoiled(function):
    """The last element of the last output, or of the first operand if there is none, is made wrong."""

    def wrong(*operands, **parameters):
        result = function(*operands, **parameters)
        last = operands[0] if result is None else result[-1] if isinstance(result, tuple) else result
        last.data[(-1,) * last.dim()] = (last.data[(-1,) * last.dim()].double().abs() * 1.25 + 1).to(last.dtype)
        return result

    return wrong


def layer():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(40, 8), torch.nn.GELU())


X, W, F32 = normal(6, 40), normal(40), normal(6, 40, dtype=torch.float32)
CALLS = {
    "keywords": (norm, (), {"eps": 1e-3, "weight": W, "x": X}),
    "none": (norm, (X, None), {}),
    "gradients": (norm, (normal(6, 40, grad=True), normal(40, grad=True)), {}),
    "not a leaf": (norm, (normal(6, 40, grad=True) * 2,), {}),
    "one tensor twice": (torch.mul, (normal(6, 40, grad=True),) * 2, {}),
    "list": (lambda parts: torch.stack(parts).sum(0), ([X, X * 2, X + 1],), {}),
    "tuple": (lambda pair, scale: pair[0] * pair[1] * scale, ((X, W), 0.3), {}),
    "module": (layer(), (normal(6, 40, dtype=torch.float32, grad=True),), {}),
    "module, no gradient": (layer(), (F32,), {}),
    "softmax": (torch.softmax, (X, -1), {}),
    "layer_norm": (functional.layer_norm, (X, (40,), W), {}),
    "matmul": (torch.matmul, (X, X.T), {}),
    "method": (torch.Tensor.cumsum, (F32, 1), {}),
    "several outputs": (lambda x: (x.exp(), None, x.sum(0)), (F32,), {}),
    "named tuple": (lambda x: x.max(1), (F32,), {}),
    "indices": (functional.embedding, (torch.tensor([0, 5, 5]), normal(6, 40, grad=True)), {}),
    "integers": (lambda a: a * a + 1, (torch.arange(9, dtype=torch.int32),), {}),
    "fp8 in": (lambda a, w: a.float() @ w.float(), (X.to(torch.float8_e4m3fn), W), {}),
    "fp8 out": (lambda x: (x.float() * 3).to(torch.float8_e4m3fn), (X,), {}),
    "float64": (lambda x: x.exp().sum(1), (normal(6, 40, dtype=torch.float64, grad=True),), {}),
    "views": (norm, (normal(40, 12).T[1::2], W[:1].expand(40)), {}),
    "in place": (add_in_place, (X, W), {}),
    "0-d": (lambda x, scale: (x * scale).sum(), (F32, normal(dtype=torch.float32, grad=True)), {}),
}


@pytest.mark.parametrize(("formula", "operands", "parameters"), CALLS.values(), ids=CALLS)
def test_a_right_kernel_passes_and_one_wrong_element_fails(formula, operands, parameters):
    before = X.clone()
    assert_conforms(formula, formula, *operands, **parameters)
    with pytest.raises(AssertionError, match=r"1 of [\d,]+ outputs are bad"):
        assert_conforms(spoiled(formula), formula, *operands, **parameters)
    assert torch.equal(X, before)


def test_empty_tensors_are_judged_by_their_shape():
    assert_conforms(norm, norm, normal(0, 40, grad=True), normal(40, grad=True))
    with pytest.raises(AssertionError, match="shape"):
        assert_conforms(lambda x: x.T, norm, normal(0, 40))


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch_state.applied({"default dtype": torch.bfloat16, "default device": torch.device("meta")}),
    ],
    ids=["no_grad", "inference_mode", "autocast", "defaults"],
)
def test_the_callers_modes_are_followed(context):
    def product(x, weight):
        return functional.linear(x, weight).tanh()

    weight = normal(5, 40, dtype=torch.float32, grad=True)
    with context():
        x = F32 / 8
        assert_conforms(product, product, x, weight)
        assert_conforms(add_in_place, add_in_place, x, x[0] * 2)
        with pytest.raises(AssertionError, match="element-wise"):
            assert_conforms(spoiled(product), product, x, weight)
        with pytest.raises(AssertionError, match="changed x"):
            assert_conforms(lambda x: x.mul_(2), lambda x: x * 2, x)
        assert torch.equal(x, F32 / 8)


class HalfGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, upstream: upstream / 2)


WRONG = {
    "returned dtype torch.float32, expected torch.bfloat16": lambda x: norm(x).float(),
    r"returned shape \(240,\)": lambda x: norm(x).flatten(),
    "returned 0 tensors, and the formula 1": lambda x: None,
    "returned 2 tensors": lambda x: (norm(x), x),
    "returned float, expected a tensor": lambda x: 1.0,
    "240 not finite": lambda x: norm(x) * torch.nan,
    "changed x": lambda x: (norm(x.clone()), x.data.zero_())[0],
    "bound of dx": lambda x: norm(HalfGradient.apply(x)),
    "gives no gradient": lambda x: norm(x).detach(),
}


@pytest.mark.parametrize(("message", "subject"), WRONG.items(), ids=range(len(WRONG)))
def test_a_failure_says_what_is_wrong(message, subject):
    x = normal(6, 40, grad=True)
    with pytest.raises(AssertionError, match=message) as failure:
        assert_conforms(subject, norm, x)
    assert "GPUCONFORM_REPRODUCERS=DIR" in str(failure.value)
    assert torch.equal(x, X)
    assert x.grad is None


def test_an_error_of_the_subject_is_its_own():
    with pytest.raises(ZeroDivisionError):
        assert_conforms(lambda x: 1 / 0, norm, X)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x @ x, "the formula raised RuntimeError"),
        (lambda x, missing: x, "the formula raised TypeError"),
        (lambda x: x + torch.rand(40), "random numbers"),
        (lambda x: torch.fft.rfft(x.float()).real, "no error rule"),
        (lambda x: x.log(), "is NaN in"),
        (lambda x: None, "returns no tensor"),
    ],
)
def test_an_error_of_the_formula_is_not_the_subjects(formula, message):
    with pytest.raises(ValueError, match=message):
        assert_conforms(norm, formula, X)


def test_there_is_no_tolerance_unless_the_formula_has_such_a_parameter():
    with pytest.raises(TypeError, match="no atol or rtol: there is no tolerance"):
        assert_conforms(norm, norm, X, atol=1e-2, rtol=1e-2)
    assert_conforms(*[lambda x, *, atol: x + atol] * 2, X, atol=0.5)


def test_a_subjects_settings_reach_neither_the_reference_nor_the_caller():
    def meddling(x):
        y = norm(x)
        torch.set_default_dtype(torch.float16)
        torch.set_default_device("meta")
        torch.set_autocast_enabled("cpu", True)
        return y

    assert_conforms(meddling, norm, F32)
    assert (torch.empty(1).dtype, torch.empty(1).is_cpu, torch.is_autocast_enabled("cpu")) == (
        torch.float32,
        True,
        False,
    )


def test_a_registered_function_keeps_its_declaration():
    def coarse(x, weight):
        x, weight = ((t.view(torch.int32) + 0x1000 & -0x2000).view(torch.float32) for t in (x, weight))
        return functional.conv2d(x, weight)

    def attend(*operands, **parameters):
        return functional.scaled_dot_product_attention(*operands, **parameters)

    operands = normal(2, 8, 9, 9, dtype=torch.float32), normal(4, 8, 3, 3, dtype=torch.float32)
    with pytest.raises(AssertionError, match=r'would pass with .*operands="tf32"'):
        assert_conforms(coarse, functional.conv2d, *operands)
    assert_conforms(coarse, functional.conv2d, *operands, arithmetic=gpuconform.Arithmetic("tf32"))
    with only([]):
        gpuconform.conv2d("a", dtypes=[torch.float32], devices=["cpu"], arithmetic=gpuconform.Arithmetic("tf32"))(
            coarse
        )
        assert_conforms(coarse, functional.conv2d, *operands)
        gpuconform.attention("a", dtypes=[torch.float32], devices=["cpu"])(attend)
        q, k = (normal(2, 2, length, 16, dtype=torch.float32, grad=True) for length in (5, 9))
        assert_conforms(attend, functional.scaled_dot_product_attention, q, k, k, is_causal=True)


def test_an_operand_can_still_grow_afterwards():
    gpuconform.assert_conforms(torch.neg, torch.neg, x := torch.ones(4))
    assert len(x.resize_(4096)) == 4096
