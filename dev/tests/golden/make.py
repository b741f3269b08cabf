"""Makes the golden tensors of test_formats.py with each project's own quantizer and packer, and none of our code.

    python dev/tests/golden/make.py PROJECT...

Each project must be installed, and its version becomes part of the file's name. auto-gptq 0.7.1 and
compressed-tensors 0.12.2, a release that still writes activation order, need transformers 4.51.
"""

import json
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

N, K = 32, 64


def dense_weights(n=N, k=K, dtype=torch.float16, one_sided=True):
    """Row 0 is empty. Row 1 has no negative weight, which gives it the zero point 0, and row 2 no positive one."""
    dense = torch.randn(n, k, generator=torch.Generator().manual_seed(0)) * 0.05
    dense[0], dense[2] = 0, -dense[2].abs()
    if one_sided:
        dense[1] = dense[1].abs()
    return dense.to(dtype)


def column_order(k, scattered):
    return torch.randperm(k, generator=torch.Generator().manual_seed(1)) if scattered else torch.arange(k)


def linear_of(weight):
    linear = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    linear.weight.data = weight
    return linear


def layer(format_name, scheme, dense, packed, order=None):
    tensors = {"dense": dense, **packed} | ({"order": order} if scheme[3] else {})
    return {"format": format_name, "scheme": scheme}, tensors


def gptq_grid(quantizer, quantize, dense, group_size, order):
    """The weights on the grid, scales, zeros and group index, as GPTQ hands them to its packer."""
    on_grid, scales, zeros = dense.float(), [], []
    for columns in order.split(group_size or K):
        quantizer.find_params(on_grid[:, columns], weight=True)
        on_grid[:, columns] = quantize(on_grid[:, columns])
        scales.append(quantizer.scale.clone())
        zeros.append(quantizer.zero.clone())
    return linear_of(on_grid), torch.cat(scales, 1), torch.cat(zeros, 1), (order.argsort() // (group_size or K)).int()


GPTQ_SCHEMES = [(4, 32, False, False), (4, 32, True, True), (8, None, True, False)]


def gptq_tensors(module):
    return {name: getattr(module, name).clone() for name in ("qweight", "qzeros", "g_idx")} | {
        "scales": module.scales.half()
    }


def auto_gptq():
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import Quantizer

    for scheme in GPTQ_SCHEMES:
        bits, group_size, zero_points, scattered = scheme
        dense, order, quantizer = dense_weights(one_sided=not zero_points), column_order(K, scattered), Quantizer()
        quantizer.configure(bits, perchannel=True, sym=not zero_points)
        module = QuantLinear(bits, group_size or -1, K, N, bias=False)
        module.pack(*gptq_grid(quantizer, quantizer.quantize, dense, group_size, order))
        yield layer("gptq-v1", scheme, dense, gptq_tensors(module), order)


def gptqmodel():
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import Quantizer
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for version, scheme in [*((2, scheme) for scheme in GPTQ_SCHEMES), (1, GPTQ_SCHEMES[1])]:
        bits, group_size, zero_points, scattered = scheme
        dense, order = dense_weights(one_sided=version == 2), column_order(K, scattered)
        config = QuantizeConfig(bits=bits, group_size=group_size or -1, sym=not zero_points, desc_act=scattered)
        quantizer = Quantizer(config)
        quantizer.configure(perchannel=True)
        module = TorchLinear(bits, group_size or -1, not zero_points, scattered, K, N)
        module.pack_original(*gptq_grid(quantizer, quantizer.quantize, dense, group_size, order))
        if version == 1:
            convert_gptq_v2_to_v1_format_module(module, config)
        yield layer(f"gptq-v{version}", scheme, dense, gptq_tensors(module), order)


def autoawq():
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer

    for group_size in (32, 64):
        dense, options = dense_weights(), SimpleNamespace(group_size=group_size, zero_point=True, w_bit=4)
        on_grid, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(options, dense.clone())
        module = WQLinear_GEMM.from_linear(linear_of(on_grid), 4, group_size, scales=scales.T, zeros=zeros.T)
        yield layer("awq", (4, group_size, True, False), dense, module.state_dict())


def compressed_tensors():
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    orders_columns = hasattr(PackedQuantizationCompressor, "compress_weight")
    ordered = [((4, 32, True, True), K, torch.float16)]
    plain = [
        ((4, 32, False, False), K, torch.bfloat16),
        ((4, 32, True, False), K, torch.float16),
        ((4, None, True, False), 61, torch.float32),
        ((8, None, False, False), 61, torch.float16),
        ((8, 32, True, False), K, torch.bfloat16),
    ]
    for scheme, k, dtype in ordered if orders_columns else plain:
        bits, group_size, zero_points, scattered = scheme
        # 13 rows fill no word of zero points. The older release has another scale for an empty row, so it gets none.
        dense, order = dense_weights(13 + scattered, k, dtype)[int(scattered) :], column_order(k, scattered)
        strategy = "group" if group_size else "channel"
        arguments = QuantizationArgs(num_bits=bits, group_size=group_size, symmetric=not zero_points, strategy=strategy)
        scales, zeros = calculate_qparams(
            *dense[:, order].unflatten(1, (-1, group_size or k)).aminmax(dim=2), arguments
        )
        if orders_columns:
            index = (order.argsort() // group_size).int()
            packed = PackedQuantizationCompressor().compress_weight(dense, scales, arguments, zeros, index)
            packed |= {"weight_scale": scales, "weight_g_idx": index}
        else:
            state = {"weight": dense, "weight_scale": scales, "weight_zero_point": zeros}
            packed = PackedQuantizationCompressor.compress(state, QuantizationScheme(targets=[], weights=arguments))
        yield layer("compressed-tensors", scheme, dense, packed, order)


PROJECTS = {
    "auto-gptq": auto_gptq,
    "gptqmodel": gptqmodel,
    "autoawq": autoawq,
    "compressed-tensors": compressed_tensors,
}

if __name__ == "__main__":
    for project in sys.argv[1:]:
        descriptions, layers = zip(*PROJECTS[project](), strict=True)
        tensors = {f"{i}.{name}": t.contiguous().clone() for i, each in enumerate(layers) for name, t in each.items()}
        path = Path(__file__).with_name(f"{project}-{metadata.version(project)}.safetensors")
        save_file(tensors, path, {"layers": json.dumps(descriptions)})
