"""Translates a CUDA source to C++ for the host."""

import re

PTX = {
    r"": None,
    r"griddepcontrol\..*|wgmma\.fence\..*|prefetch\.tensormap .*|cp\.async\.bulk\.commit_group;": None,
    r"setmaxnreg\..*": None,
    r"mov\.u32 %0, %%smid;": "multiprocessor",
    r"cvt\.f32\.f16 .*": "widen",
    r"cvt\.rn\.b?f16\.f32 .*": "narrow",
    r"fma\.rn\.b?f16x2 .*": "fma2",
    r"lop3\.b32 .*, 0xea;": "mask_and_set",
    r"cp\.async\.c[ag]\.shared\.global \[%0\], \[%1\], %2, %3;": "copy",
    r"cp\.async\.commit_group;": "commit_copies",
    r"cp\.async\.wait_group %0;": "wait_for_groups",
    r"ldmatrix\.sync\.aligned\.m8n8\.x4\.shared\.b16 .*": "ldmatrix",
    r"mma\.sync\.aligned\.m16n8k(16\.row\.col\.f32|8\.row\.col\.f32\.tf32|32)\..*": "mma",
    r"mma\.sync\.aligned\.m8n8k16\.row\.col\.s32\.s8\..*": "mma_m8",
    r"mma\.sync\.aligned\.m16n8k8\.row\.col\.f32\.f16\..*": "mma_k8",
    r"fence\.proxy\.async\.shared::cta;": "proxy_fence",
    r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k\d+\..*\}, %\d+, %\d+, 1(, 1, 1(, 0, 0)?)?;": "wgmma",
    r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k16\..*\}, \{.*\}, %\d+, 1, 1, 1, 0;": "wgmma_from_registers",
    r"wgmma\.commit_group\..*": "commit_wgmma",
    r"wgmma\.wait_group\..*": "wait_for_wgmma",
    r"cvt\.rn\.b?f16x2\.f32 %0, %2, %1;": "narrow2",
    r"stmatrix\.sync\.aligned\.m8n8\.x2\.trans\.shared\.b16 .*": "stmatrix_x2",
    r"stmatrix\.sync\.aligned\.m8n8\.x4\.trans\.shared\.b16 .*": "stmatrix_x4",
    r"\{ .* elect\.sync .*": "elect",
    r"bar\.sync 1, 128;": "sync_warpgroup",
    r"mbarrier\.init\..*": "start_barrier",
    r"mbarrier\.arrive\.shared.*": "arrive",
    r"mbarrier\.arrive\.expect_tx\..*": "arrive_expecting",
    r"\{ .* mbarrier\.try_wait\.parity\..*": "try_wait",
    r"cp\.async\.bulk\.shared::cluster\.global\.mbarrier.*": "copy_bytes",
    r"cp\.async\.bulk\.tensor\.2d\.shared::cluster\.global\.mbarrier::complete_tx::bytes .*": "copy_matrix_box",
    r"cp\.async\.bulk\.tensor\.3d\.shared::cluster\.global\.mbarrier.*": "copy_box",
    r"cp\.async\.bulk\.tensor\.4d\.shared::cluster\.global\.im2col\..*, \{0, %7\};": "copy_pixels",
    r"cp\.async\.bulk\.tensor\.2d\.global\.shared::cta\.bulk_group .*": "store_box",
    r"cp\.async\.bulk\.wait_group\.read 0;": "wait_for_stores",
}
"""Maps each instruction to the function of ptx.h or tma.h that emulates it."""

STRING = r'"(?:[^"\\]|\\.)*"'
DYNAMIC = r"extern\s+__shared__\s+(?:__align__\(\d+\)\s+)?([\w ]+?)\s+(\w+)\[\];"


def with_plain_attributes(text):
    """Runs before the preprocessor. Shared memory becomes the library's only static storage."""
    text = re.sub(DYNAMIC, r"\1* const \2 = (\1*)dynamic_shared;", text)
    text = re.sub(r"__launch_bounds__\((?:[^()]|\([^()]*\))*\)|^\s*#pragma unroll.*", "", text, flags=re.M)
    return '#include "builtins.h"\n' + text.replace("__shared__", "static")


def for_the_host(text):
    """Runs after the preprocessor. Each kernel gets a function that describes it to the runtime."""
    kernels = re.findall(r"__global__\s+void\s+(\w+)", text)
    parts, rest = [], text.replace("__global__", "")
    while found := re.search(r"\basm\s*(?:volatile\s*)?\(", rest):
        sections, end = _sections(rest, found.end())
        parts += [rest[: found.start()], _call(*sections[:3])]
        rest = rest[end:]
    describers = [
        f'extern "C" __attribute__((visibility("default"))) Kernel describe_{name}() {{ return describe<{name}>(); }}'
        for name in kernels
    ]
    return "".join([*parts, rest, *describers])


def _sections(text, start):
    """Returns the parts of an asm statement, each as its list of items, and where it ends."""
    sections, depth, item = [[]], 0, start
    for token in re.compile(rf"{STRING}|[(),:]").finditer(text, start):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth < 0 or (depth == 0 and token[0] in (",", ":")):
            sections[-1] += filter(None, [text[item : token.start()].strip()])
            sections += [[]] if token[0] == ":" else []
            item = token.end()
        if depth < 0:
            return [*sections, [], []], token.end()
    raise ValueError("an asm statement does not end")


def _call(template, outputs, inputs):
    instruction = "".join(piece[1:-1] for piece in re.findall(STRING, template[0]))
    name = next((name for pattern, name in PTX.items() if re.fullmatch(pattern, instruction)), "unknown")
    if name is None:
        return "(void)0"
    places = "".join(f"&{re.sub(STRING, '', operand, count=1)}, " for operand in outputs)
    values = "".join(f"bits_of{re.sub(STRING, '', operand, count=1)}, " for operand in inputs)
    types = re.findall(r"bf16|tf32|e4m3|e5m2|s8", instruction) or ["f16"]
    operands = f"{{out_, in_, {len(outputs)}, Operands::{types[0].upper()}}}"
    return f"({{ void* const out_[] = {{{places}0}}; const Word in_[] = {{{values}0}}; ptx_{name}({operands}); }})"
