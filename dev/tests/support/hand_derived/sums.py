"""The budgets of convolution and quantized GEMM on random operands, from the table in docs/methods/bounds.md."""

import math

import torch
from torch.nn import functional

from gpuconform.operators.definition import OUTPUT, UPSTREAM

FP32_ROUNDOFF, FP32_SMALLEST_NORMAL = 2.0**-24, 2.0**-126
OPERAND_TRUNCATION = {"tf32": 2.0**-10, "3xtf32": 2.0**-20}


def roundoff(dtype):
    return torch.finfo(dtype).eps / 2


def error_scale(operand, floor):
    return operand.abs().clamp_min(floor) * (operand != 0)


def product_error(arithmetic):
    return math.sqrt(2) * OPERAND_TRUNCATION.get(arithmetic.operands, 0.0)


def squared_sum_error(terms, squares, total, arithmetic, dtype, on_gpu, copies=1.0):
    """The squared budget of adding up products, relative to the mean square of the partial sums."""
    squared = (roundoff(dtype) if arithmetic.sums == "16-bit" else FP32_ROUNDOFF) ** 2 * (terms * copies + 2)
    if on_gpu and (dtype != torch.float32 or arithmetic.operands in OPERAND_TRUNCATION):
        by_chance = 2 * math.log(2e9 * total.numel()) * squares
        one_sided = (total / (terms * squares)).sqrt().where(total > by_chance, 0)
        products = terms * (3 if arithmetic.operands == "3xtf32" else 1)
        squared = squared + (FP32_ROUNDOFF * products * (1 / 8 + one_sided / 2)) ** 2
    return squared


def conv_budgets(case, operands, arithmetic, on_gpu):
    """Map each output and gradient to its value and its budget."""

    def sums(x, weight, upstream):
        leaves = x.clone().requires_grad_(), weight.clone().requires_grad_()
        y = functional.conv2d(*leaves, None, case.stride, case.padding, case.dilation, case.groups)
        return y.detach(), *torch.autograd.grad(y, leaves, upstream), upstream.sum((0, 2, 3))

    wide = [operands[name].double() for name in ("x", "weight", UPSTREAM)]
    pixels, taps = case.batch * math.prod(case.out_size), math.prod(case.filter_size)
    lengths = {OUTPUT: case.terms, "dx": case.out_channels // case.groups * taps, "dweight": pixels, "dbias": pixels}
    found, dtype = {}, operands["x"].dtype
    for (name, terms), total, squares in zip(lengths.items(), sums(*wide), sums(*map(torch.square, wide)), strict=True):
        bias = operands["bias"].double()[:, None, None] if name == OUTPUT else 0
        # The gradient of the bias has no products, so it meets no tensor core and no truncated operand.
        multiplies, partial_sums = name != "dbias", squares + total**2
        squared = squared_sum_error(terms, squares, total**2, arithmetic, dtype, on_gpu and multiplies)
        squared = squared * (partial_sums + 2 * bias**2) + multiplies * product_error(arithmetic) ** 2 * partial_sums
        found[name] = total + bias, squared.sqrt()
    return found


def qgemm_budgets(case, operands, arithmetic, on_gpu):
    """Map the output and the gradient of x to its value and its budget."""
    codes, zeros, scales = (operands[name].double() for name in ("codes", "zeros", "scales"))
    dense = (codes - zeros[:, operands["group_index"]]) * scales[:, operands["group_index"]]
    found, dtype = {}, operands["x"].dtype
    rounding = roundoff(dtype) if arithmetic.operands == "exact" else product_error(arithmetic)
    for name, left, right in ((OUTPUT, operands["x"].double(), dense.T), ("dx", operands[UPSTREAM].double(), dense)):
        total, squares = left @ right, left.square() @ right.square()
        squared = squared_sum_error(len(right), squares, total**2, arithmetic, dtype, on_gpu) + rounding**2
        found[name] = total, (squared * (squares + total**2)).sqrt()
    return found
