"""The jobs that each level measures and compares with their predictions."""

from dataclasses import replace
from typing import Any

from gpuconform.core.levels import Level
from gpuconform.device.discovery import Device
from gpuconform.workloads.vram.free_memory import has_bf16, runs_full_size_models
from gpuconform.workloads.vram.job import Attention, Job, Optimizer, Precision, built_in_config, cut_config
from gpuconform.workloads.vram.program import BACKWARD, DECODE, FORWARD, LIBRARIES, LOAD, PREFILL, STEPS, UPDATE
from gpuconform.workloads.vram.validation.judgement import DRIVER_PARTS
from gpuconform.workloads.vram.validation.technique_jobs import SMALL_BATCH, SMALL_LENGTH, WITHOUT_BF16, technique_jobs

MANY_STEPS = 12
LAZY, EAGER = "lazy", "eager"
TRAINING_PHASES = [f"{phase}-{step}" for step in range(1, STEPS + 1) for phase in (FORWARD, BACKWARD, UPDATE)]

STANDARD_JOBS = (
    "gpt2         mixed-fp16  adamw     eager   8  1024",
    "gpt2-medium  bf16        momentum  sdpa    8  1024",
    "gpt2-large   fp32        none      eager   4  1024",
    "gpt2-xl      fp16        sgd       sdpa    4  1024",
    "phi-1_5      mixed-bf16  momentum  eager   4   512",
    "phi-2        mixed-fp16  none      sdpa    2  2048",
    "llama-2-7b   bf16        sgd       sdpa    1  2048",
    "mistral-7b   fp16        none      eager   2  1024",
)
DEEP_JOBS = (
    "gpt2         fp32        sgd       sdpa   12  1024",
    "gpt2         fp16        none      sdpa   32   512",
    "gpt2         mixed-bf16  momentum  sdpa    3   333",
    "gpt2-medium  fp32        adamw     eager   2  1024",
    "gpt2-medium  mixed-bf16  none      eager  16   256",
    "gpt2-medium  mixed-fp16  sgd       sdpa    8   512",
    "gpt2-large   mixed-bf16  adamw     sdpa    4  1024",
    "gpt2-large   fp16        momentum  eager   4   512",
    "gpt2-large   bf16        adamw     eager   1   777",
    "gpt2-xl      mixed-fp16  momentum  eager   2   512",
    "gpt2-xl      bf16        none      eager   8  1024",
    "gpt2-xl      fp32        adamw     sdpa    1  1024",
    "phi-1_5      fp32        none      sdpa    4  2048",
    "phi-1_5      mixed-fp16  adamw     sdpa    2  2048",
    "phi-1_5      bf16        sgd       eager   8   512",
    "phi-2        mixed-bf16  sgd       sdpa    2  1024",
    "phi-2        fp16        adamw     eager   1  1024",
    "phi-2        fp32        momentum  sdpa    1   512",
    "llama-2-7b   fp16        none      sdpa    4  4096",
    "llama-2-7b   bf16        momentum  eager   1  1024",
    "llama-2-7b   mixed-bf16  none      eager   1  1000",
    "llama-2-7b   mixed-fp16  sgd       sdpa    1   256",
    "mistral-7b   bf16        none      sdpa    1  8192",
    "mistral-7b   bf16        momentum  sdpa    1  2048",
    "mistral-7b   fp32        sgd       eager   1   512",
    "mistral-7b   fp16        sgd       sdpa    2   512",
)
"""The columns are model, precision, optimizer, attention, batch and length. All are predicted to fit an 80 GB H100."""

CUT_TRAINING, CUT_INFERENCE = (1024, 512), (4096, 2048)
"""The most tokens that a cut model takes, in a batch and in one sequence."""

CPU_JOB_INDEXES = (0, 4, 6, 7)
"""Of the standard jobs, the CPU runs one for each family of models."""

FAMILY_MODELS = {"gpt2": "gpt2", "phi": "phi-2"}
_SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 160}
SMALL_FAMILIES: dict[str, dict[str, Any]] = {
    "gpt2": {"n_layer": 2, "n_embd": 64, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0},
    "phi": _SMALL | {"partial_rotary_factor": 0.5},
    "llama": _SMALL | {"num_key_value_heads": 4},
    "mistral": _SMALL | {"num_key_value_heads": 2, "sliding_window": 16},
}


def jobs(device: Device, level: Level) -> list[Job]:
    if level == Level.SMOKE:
        return []
    standard = STANDARD_JOBS if device.is_gpu else [STANDARD_JOBS[index] for index in CPU_JOB_INDEXES]
    # Two models of one family are the same when small.
    plain = dict.fromkeys(_job(row, device) for row in (STANDARD_JOBS + DEEP_JOBS if level == Level.DEEP else standard))
    return [*plain, *(technique_jobs(device) if level == Level.DEEP else ())]


def long_jobs(device: Device, level: Level) -> list[Job]:
    """The job that is run for MANY_STEPS to find leaks. It has dropout, a gradient scaler and AdamW."""
    return jobs(device, level)[:1]


def loadings(device: Device, level: Level) -> list[str]:
    return [LAZY, EAGER] if level == Level.DEEP else [LAZY]


def eagerly_loaded_jobs(device: Device, level: Level) -> list[Job]:
    return long_jobs(device, level) if EAGER in loadings(device, level) else []


def driver_parts(device: Device, level: Level) -> list[str]:
    return list(DRIVER_PARTS)


def phases(device: Device, level: Level) -> list[str]:
    """The names have hyphens for spaces, which `-k` cannot spell."""
    return [LIBRARIES, LOAD, FORWARD, PREFILL, DECODE, *TRAINING_PHASES]


def has_phase(job: Job, phase: str) -> bool:
    own = TRAINING_PHASES if job.trains else (PREFILL, DECODE) if job.new_tokens else (FORWARD,)
    return phase in (LIBRARIES, LOAD, *own)


def _job(row: str, device: Device) -> Job:
    name, precision, optimizer, attention, batch, length = row.split()
    settings = Precision(precision), Optimizer(optimizer), Attention(attention)
    if device.is_gpu:
        job = Job(name, built_in_config(name), int(batch), int(length), *settings)
        if not has_bf16(device):
            job = replace(job, precision=WITHOUT_BF16.get(job.precision, job.precision))
        return job if runs_full_size_models(device) else _cut(job)
    family = name.partition("-")[0]
    config = built_in_config(FAMILY_MODELS.get(family, name), vocab_size=384, **SMALL_FAMILIES[family])
    return Job(f"{family}-small", config, SMALL_BATCH, SMALL_LENGTH, *settings)


def _cut(job: Job) -> Job:
    tokens, max_length = CUT_TRAINING if job.trains else CUT_INFERENCE
    length = min(job.length, max_length)
    return replace(job, model=f"{job.model}-cut", config=cut_config(job.model), batch=tokens // length, length=length)
