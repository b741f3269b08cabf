"""`gpuconform profile qgemm`, on the CPU and on a fake GPU whose times are made up."""

from types import SimpleNamespace

import pytest

from gpuconform.core.outcomes import BusyOrThrottled, ExitCode, NotApplicable
from gpuconform.operators.quantized_gemm.case import QgemmCase
from gpuconform.profile.qgemm import peers, plan


def test_the_ratios_are_of_sums_over_the_projections(profile, in_process, monkeypatch, tmp_path):
    monkeypatch.setattr(plan, "KERNELS", {"auto": plan.KERNELS["auto"]})
    result = profile("qgemm", "--rows=16,1")
    times = [row["median_us"] for row in result.document["rows"] if row["m"] == 16]
    assert (result.exit_code, len(times)) == (0, 4)
    for ratio, other in (("over_cublas", "dense-fp16"), ("over_read_floor", "read-floor")):
        expected = sum(us["auto-fp16"] for us in times) / sum(us[other] for us in times)
        assert result.document["summary"][ratio]["16"] == pytest.approx(expected)
    assert "Humming: It was not timed" in result.stdout
    assert (tmp_path / "qgemm.png").exists()


@pytest.fixture
def made_up_times(fake_gpu, monkeypatch):
    """Each call returns its own time. The floor takes 8 µs if it is launched to overlap, and 10 µs if not."""

    def time_calls(calls, device):
        return SimpleNamespace(median_us=calls[0]())

    def launch(name, blocks, threads, *arguments, overlap):
        return 8 if overlap else 10

    def too_old(weights):
        raise NotApplicable("needs sm_90")

    widths = dict(zip(plan.LAYER_OF_VICUNA_7B, (8, 16, 24, 32), strict=True))
    monkeypatch.setattr(
        plan, "projection", lambda _, name, m, group, device: QgemmCase(m, 128, widths[name], group, name=name)
    )
    kernels = {"auto": lambda _: lambda x: 12 * len(x), "gemv": lambda _: lambda x: 20, "wgmma": too_old}
    monkeypatch.setattr(plan, "KERNELS", kernels)
    monkeypatch.setattr(plan, "activate", lambda kind, x: [*x, "a row more"])
    for module in (plan, peers):
        monkeypatch.setattr(module, "time_calls", time_calls)
        monkeypatch.setattr(module, "cold_copies", lambda *_: 2)
    monkeypatch.setattr(peers, "_dense", lambda _: lambda x: 48)
    monkeypatch.setattr(peers.vendor, "int4", lambda weights: lambda x: 24 if x.dtype == weights.scales.dtype else None)
    monkeypatch.setattr(peers, "_humming", too_old)
    monkeypatch.setattr(peers, "floor_source", lambda: SimpleNamespace(launch=launch))
    monkeypatch.setattr(peers, "multiprocessors_of", lambda device: 132)


def test_on_a_gpu_the_floor_that_starts_early_leads(profile, made_up_times):
    result = profile("qgemm", "--rows=1,512")
    assert result.exit_code == 0
    assert result.document["summary"] == {
        "over_overlapped_floor": {"1": 1.5, "512": 768},
        "over_read_floor": {"1": 1.2, "512": 614.4},
        "over_cublas": {"1": 0.25, "512": 128},
        "over_torch": {"1": 0.5, "512": 256},
        "dependent_over_overlapped_floor": {"1": 3, "512": 769.5},
        "gemm_wins_from": None,
    }
    assert result.section.tables[-1].headings[1:3] == ["over overlapped floor", "over read floor"]
    assert "over overlapped-floor: 1.50 at M = 1, 768.00 at M = 512\nauto-fp16 over read-floor: 1.20" in result.stdout
    assert "auto-dependent-fp16 over overlapped-floor: 3.00 at M = 1" in result.stdout
    assert [row["gemv-fp16"] for row in result.csv["qgemm"][:2]] == ["20.0", ""]
    assert "(not applicable): wgmma-fp16 on qkv; " in result.stdout


def test_a_kernel_that_lacks_a_projection_has_no_sum(profile, made_up_times):
    def throttled_once(weights):
        if len(weights.codes) == 16:
            raise BusyOrThrottled("too hot")
        return lambda x: 12

    plan.KERNELS["auto"] = throttled_once
    result = profile("qgemm", "--rows=1")
    assert (result.exit_code, result.document["summary"]) == (ExitCode.UNFIT, {"gemm_wins_from": None})
    assert [row["auto-fp16"] for row in result.csv["qgemm"]] == ["12.0", "", "12.0", "12.0"]


def test_more_rows_than_a_plot_has_ticks_still_reach_the_page(profile, made_up_times):
    result = profile("qgemm", f"--rows={','.join(map(str, range(1, 100)))}")
    assert (len(result.section.plots[0].ticks), len(result.csv["qgemm"])) == (50, 4 * 99)
