"""The errors of the prediction for generation, quantization, fine-tuning and sharding, and the traces behind them.

See docs/methods/memory.md.
"""

import gzip
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, nullcontext
from dataclasses import astuple
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click

from gpuconform.device.discovery import Device, find_devices
from gpuconform.device.processes import Pool
from gpuconform.workloads.vram import DEFAULT_SETTINGS
from gpuconform.workloads.vram.job import Job, Lora
from gpuconform.workloads.vram.validation.technique_jobs import MODELS, job_with, sized, technique_jobs

GIB = 2**30
OURS, LIBRARIES = "ours", "libraries"
_EXPERTS = {"num_experts_per_tok": 4, "layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16}
_LATENT_EXPERTS = {"first_k_dense_replace": 1, "n_routed_experts": 16, "moe_intermediate_size": 1408}
OTHER_MODELS = MODELS | {
    "gemma2": sized("gemma2", 2304, 8, 4, 9216, 256_000),
    "gpt-oss": sized("gpt_oss", 2880, 64, 8, 2880, 32_000, num_local_experts=8, **_EXPERTS),
    "qwen3-moe": sized("qwen3_moe", 2048, 32, 4, 6144, 32_000, num_experts=32, head_dim=128),
    "qwen3.5": sized("qwen3_5_text", 2048, 8, 2, 6144, 32_000, **_HYBRID),
    "deepseek-moe": MODELS["deepseek"] | _LATENT_EXPERTS | {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 6},
    "granite-6": MODELS["granite"] | {"num_hidden_layers": 6, "vocab_size": 8192},
}
QLORA = {"lora": Lora(16), "quantization": "nf4"}
FIRST: tuple[tuple[str, str, str, dict[str, Any]], ...] = (
    (OURS, "gemma2", "mixed-bf16 momentum 2 512", {}),
    (OURS, "gemma2", "fp32 sgd 2 512", {"attention": "eager"}),
)
"""Reserved memory depends on the driver's addresses, so these run in processes that have not yet used the GPU."""

OTHERS: tuple[tuple[str, str, str, dict[str, Any]], ...] = (
    (LIBRARIES, "granite", "mixed-bf16 adamw-8bit 1 1024", QLORA | {"checkpointing": True}),
    (LIBRARIES, "olmo", "mixed-bf16 adamw 1 1024", {"lora": Lora(16)}),
    (LIBRARIES, "gemma3", "bf16 none 2 2048", {"new_tokens": 3}),
    (LIBRARIES, "olmo", "bf16 sgd 1 1024", {"tensor_parallel": 4}),
    (LIBRARIES, "qwen2", "bf16 none 2 1024", {"new_tokens": 3, "tensor_parallel": 2}),
    (OURS, "granite-6", "mixed-bf16 adamw 2 1024", {"fsdp": 4, "checkpointing": True}),
    (OURS, "qwen3-moe", "bf16 none 2 1024", {"new_tokens": 3}),
    (OURS, "qwen3.5", "bf16 none 1 2048", {"new_tokens": 3}),
    (OURS, "gpt-oss", "bf16 none 1 1024", {"new_tokens": 3, "attention": "eager"}),
    (LIBRARIES, "olmo", "bf16 none 2 1024", {"new_tokens": 3, "quantization": "nf4"}),
    (LIBRARIES, "olmo", "fp16 none 2 1024", {"new_tokens": 3, "quantization": "int8"}),
    (LIBRARIES, "granite", "mixed-bf16 adamw-8bit 1 512", {}),
    (LIBRARIES, "granite-6", "bf16 adamw 2 1024", QLORA),
    (LIBRARIES, "granite-6", "bf16 none 32 64", {"new_tokens": 150, "attention": "eager"}),
    (OURS, "granite-6", "bf16 none 32 64", {"new_tokens": 150, "attention": "eager"}),
    (LIBRARIES, "deepseek-moe", "bf16 none 4 512", {"new_tokens": 3}),
    (LIBRARIES, "granite-6", "bf16 adamw 2 1024", {"lora": Lora(8, ("q_proj", "v_proj"))}),
    (LIBRARIES, "granite-6", "mixed-bf16 adamw 2 1024", {"lora": Lora(16), "quantization": "int8"}),
    (OURS, "granite-6", "mixed-bf16 adamw 2 1024", {"lora": Lora(16), "fsdp": 4}),
    (OURS, "qwen3-moe", "bf16 sgd 1 1024", {"checkpointing": True}),
    (OURS, "qwen2", "mixed-bf16 sgd 1 512", {"checkpointing": True}),
    (OURS, "granite-6", "bf16 none 64 16", {"new_tokens": 6}),
    (LIBRARIES, "granite-6", "mixed-bf16 sgd 2 1024", {"tensor_parallel": 2}),
    (OURS, "gemma2", "bf16 none 2 4608", {"new_tokens": 3}),
    (OURS, "gemma2", "mixed-bf16 sgd 2 512", {"attention": "eager"}),
    (OURS, "gemma2", "fp32 momentum 2 512", {"attention": "eager"}),
)


class Budget:
    """Lets jobs run side by side while their predicted memory fits."""

    def __init__(self, size_bytes: int) -> None:
        self._whole = self._free = size_bytes
        self._changed = threading.Condition()

    @contextmanager
    def taking(self, size_bytes: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._free >= min(size_bytes, self._whole))
            self._free -= size_bytes
        try:
            yield
        finally:
            with self._changed:
                self._free += size_bytes
                self._changed.notify_all()


@click.command()
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.option("--device", "kind", type=click.Choice(["cuda", "cpu"]), default="cuda", help="cpu only tries it out.")
@click.option("-k", "keyword", default="", help="Only jobs with this in their name.")
@click.option("--processes", default=4, show_default=True, help="Each takes about 0.8 GiB of the GPU for itself.")
@click.option("--gib", default=30, show_default=True, help="The memory for the jobs that run at once.")
@click.option("--seconds", default=600, show_default=True, help="Give up the jobs that have not ended by then.")
def main(out: Path, kind: str, keyword: str, processes: int, gib: int, seconds: int) -> None:
    """OUT gets traces.jsonl.gz, with a line for each job as it ends."""
    end, (device,) = time.monotonic() + seconds, find_devices(kind)
    runs = [(how, job) for how, job in all_runs(device) if keyword in f"{how} {job.id}"]
    out.mkdir(parents=True, exist_ok=True)
    budget, left = Budget(gib * GIB), len(runs)

    def run(how: str, job: Job) -> dict[str, Any]:
        row: dict[str, Any] = {"name": f"{how} {job.id}", "job": astuple(job)}
        try:
            row["predicted"] = pool.submit(predicted, job, device).result()
        except Exception as error:
            row["prediction_error"] = "".join(traceback.format_exception(error))
        with budget.taking(row.get("predicted", {}).get("reserved_bytes", 4 * GIB)):
            try:
                row["measured"] = pool.submit(measured, how, job, device).result()
            except Exception as error:
                row["error"] = "".join(traceback.format_exception(error))
        return row

    variables = DEFAULT_SETTINGS | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}
    drivers = ThreadPoolExecutor(processes)
    try:
        with Pool(processes, variables=variables) as pool, (out / "traces.jsonl.gz").open("wb") as file:
            for done in as_completed([drivers.submit(run, *one) for one in runs], end - time.monotonic()):
                file.write(gzip.compress(json.dumps(done.result()).encode() + b"\n", compresslevel=6))
                file.flush()
                click.echo(summary(done.result()))
                left -= 1
    except TimeoutError:
        drivers.shutdown(wait=False, cancel_futures=True)
        raise SystemExit(f"{left} of {len(runs)} jobs had not ended after {seconds} s") from None


def all_runs(device: Device) -> list[tuple[str, Job]]:
    first, others = (
        [(how, job_with(f"{name}-cut", OTHER_MODELS[name], row, **more)) for how, name, row, more in rows]
        for rows in (FIRST, OTHERS)
    )
    return [*first, *((OURS, job) for job in technique_jobs(device)), *others]


def predicted(job: Job, device: Device) -> dict[str, Any]:
    """An event is a phase's name, or an allocation's number, bytes (negative for a release), stream and origin."""
    import torch
    import transformers

    from gpuconform.workloads.vram.prediction.predict import predict
    from gpuconform.workloads.vram.prediction.target_gpu import target_gpu_of
    from gpuconform.workloads.vram.prediction.trace import Allocation, Release

    prediction = predict(job, target_gpu_of(device.torch))
    numbers: dict[Allocation, int] = {}
    events: list[Any] = []
    for one in prediction.events:
        if isinstance(one, Allocation):
            events.append((numbers.setdefault(one, len(numbers)), one.size_bytes, one.stream, str(one)))
        else:
            events.append((numbers[one.allocation], -one.allocation.size_bytes) if isinstance(one, Release) else one)
    return {
        "versions": [torch.__version__, transformers.__version__],
        "phases": {name: (p.requested_bytes, p.peak_bytes, p.reserved_bytes) for name, p in prediction.phases.items()},
        "reserved_bytes": prediction.reserved_bytes,
        "events": events,
    }


def measured(how: str, job: Job, device: Device) -> dict[str, Any]:
    """Each phase's trace has all of the allocator's history: action, address, bytes, stream and origin."""
    import torch
    from vram_libraries import LibraryProgram

    from gpuconform.measure import allocations
    from gpuconform.workloads.vram import measurement

    traces, events_in, start = [], allocations.events_in, time.monotonic()

    def kept(trace: list[dict[str, Any]]) -> Any:
        fields = "action", "addr", "size", "stream"
        traces.append([(*map(one.get, fields), origin(one.get("frames", []))) for one in trace])
        return events_in(trace)

    def origin(frames: list[dict[str, Any]]) -> str:
        return " < ".join(f"{Path(one['filename']).name}:{one['line']}" for one in frames[:2])

    program = patch.object(measurement, "JobProgram", LibraryProgram) if how == LIBRARIES else nullcontext()
    with patch.object(allocations, "events_in", kept), program:
        result = measurement._attempt(job, device, measurement.STEPS, lambda: None, None)
    try:
        is_clean = not device.is_gpu or allocations.release_everything()
    except RuntimeError:
        # After a fault of the GPU every call raises, so the next job needs another process.
        print(job.id, repr(result)[:500], file=sys.stderr, flush=True)
        os._exit(1)
    if isinstance(result, Exception):
        raise result
    return {
        "process": os.getpid(),
        "seconds": time.monotonic() - start,
        "left_bytes": 0 if is_clean else torch.cuda.memory_allocated(),
        "phases": {name: astuple(phase)[:3] for name, phase in result.phases.items()},
        "traces": traces,
    }


def summary(row: dict[str, Any]) -> str:
    """An error is the prediction minus the measurement. The libraries' loads are not compared."""
    if problem := row.get("error") or row.get("prediction_error"):
        return f"{row['name']}: FAILED: {problem.strip().splitlines()[-1][:150]}"
    ours, real = row["predicted"]["phases"], row["measured"]["phases"]
    skipped = ("load",) if row["name"].startswith(LIBRARIES) else ()
    peaks, reserved = (
        [max(sizes[at] for name, sizes in phases.items() if name not in skipped) for phases in (ours, real)]
        for at in (1, 2)
    )
    ends = max((ours[name][0] - real[name][0] for name in real if not (skipped and name == "decode")), key=abs)
    errors = f"peak {peaks[1] / 2**20:,.0f} MiB {peaks[0] / peaks[1] - 1:+.3%}, ends {ends:+,} B"
    return f"{row['name']}: {errors}" + ("" if skipped else f", reserved {reserved[0] / reserved[1] - 1:+.1%}")


if __name__ == "__main__":
    # The workers can call only functions that they can import.
    import vram_techniques

    vram_techniques.main()
