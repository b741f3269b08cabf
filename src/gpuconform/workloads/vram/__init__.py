"""The memory of a transformer in inference and training. See docs/reference/workloads/vram.md."""

SLOW_IMPORTS = (
    "gpuconform.workloads.vram.phi.footprint",
    "gpuconform.workloads.vram.measurement",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("auto", "gpt2", "llama", "mistral", "phi")),
)
"""A fresh process must import these before it can measure, so spare processes do it ahead of need."""

DEFAULT_SETTINGS: dict[str, str | None] = dict.fromkeys(
    (
        "PYTORCH_ALLOC_CONF",
        "PYTORCH_CUDA_ALLOC_CONF",
        "PYTORCH_NO_CUDA_MEMORY_CACHING",
        "CUBLAS_WORKSPACE_CONFIG",
        "CUBLASLT_WORKSPACE_SIZE",
        "TORCH_CUBLASLT_UNIFIED_WORKSPACE",
        "TORCH_CUDNN_SDPA_DEPRIORITIZED",
        "TORCH_CUDNN_SDPA_AVOID_RECOMPILE",
        "DISABLE_ADDMM_CUDA_LT",
    )
)
"""Memory is measured without these variables, which change the allocator, the workspaces or attention's backend."""


def measuring_variables(loading: str | None = None) -> dict[str, str | None]:
    return DEFAULT_SETTINGS | ({"CUDA_MODULE_LOADING": loading.upper()} if loading else {})


FRESH_PROCESSES: tuple[dict[str, str | None], ...] = (
    measuring_variables(),
    {},
    measuring_variables(),
    measuring_variables("lazy"),
)
"""The variables of the processes that measure phi-1.5's memory, its time, the jobs, and the long run."""
