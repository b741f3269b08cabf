"""Vulkan as a backend of the runner. Descriptions of adapters stand in for cards; Mesa's software driver is real."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from system_programs import require

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import ExitCode, FatalError, Verdict
from gpuconform.device import discovery, driver, nvml, vulkan
from gpuconform.device.discovery import (
    Device,
    Hardware,
    device_in_worker,
    find_device_refs,
    find_devices,
    resolve_backend,
)
from gpuconform.mutants.mutant import Kind, Mutant
from gpuconform.report.terminal.verdict import verdict_lines
from gpuconform.report.wording import headline
from gpuconform.results.baselines.storage import file_name
from gpuconform.results.comparison.pairing import pair_devices, pair_tests
from gpuconform.results.record import read_run
from gpuconform.runner.settings import Settings, read_settings

H100, RADEON, IRIS = "NVIDIA H100 80GB HBM3", "AMD Radeon RX 7900 XTX (RADV NAVI31)", "Intel(R) Xe Graphics (TGL GT2)"
MESA = "llvmpipe (LLVM 15.0.6, 256 bits)"
TYPES = {H100: "DiscreteGPU", RADEON: "DiscreteGPU", IRIS: "IntegratedGPU", MESA: "CPU"}
TESTS = """
    @pytest.mark.backends("vulkan")
    def test_vulkan(device, check):
        from gpuconform.device.discovery import adapter_of
        check(Finding(adapter_of(device).info["adapter_type"], failure=os.environ.get("WRONG")))
"""
MACHINE = """
import os, types, torch
from gpuconform.device import cuda, discovery, driver, nvml, vulkan
del os.environ["CUDA_VISIBLE_DEVICES"]
vulkan._enumerate = lambda: [types.SimpleNamespace(info=info) for info in {infos}]
driver.visible_uuids, discovery._has_nvidia_card = list, lambda: False
"""
WITH_CUDA = f"""
import contextlib
cards, uuids = ["NVIDIA L4", {H100!r}], ["GPU-0", "GPU-1"]
driver.visible_uuids, nvml.gpu_names = lambda: uuids, lambda: cards
discovery._usable_gpu_count, cuda.require_toolchain = lambda: 2, lambda: None
discovery.cuda_device = lambda index: discovery.Device("cuda", discovery.Hardware(cards[index]), index, uuids[index])
torch.cuda.device, torch.cuda.synchronize = lambda device: contextlib.nullcontext(), lambda: None
from gpuconform.operators.conv2d import subjects
subjects.register_inductor = lambda: None
"""


def info_of(name):
    return {"device": name, "adapter_type": TYPES[name], "backend_type": "Vulkan", "description": "1.2"}


@pytest.fixture
def machine(monkeypatch):
    def having(*names, cards=()):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(vulkan, "_enumerate", lambda: [SimpleNamespace(info=info_of(name)) for name in names])
        monkeypatch.setattr(nvml, "gpu_names", lambda: list(cards))
        monkeypatch.setattr(driver, "visible_uuids", list)
        monkeypatch.setattr(discovery, "_has_nvidia_card", lambda: bool(cards))

    return having


@pytest.fixture
def run_on(small_suite, tmp_path):
    def run(names, *arguments, more=""):
        (tmp_path / "machine.py").write_text(MACHINE.format(infos=list(map(info_of, names))) + more)
        ended = small_suite(TESTS, "-p", "machine", "-n0", "-m", "gpu", *arguments)
        assert ended.returncode == 0, ended.stdout
        return read_run(tmp_path / "out")

    return run


def names_in(run):
    return [test.id.partition("::")[2] for test in run.tests]


def test_cards_come_before_integrated_gpus_and_software_is_the_last_resort(machine):
    machine(MESA, IRIS, RADEON)
    card, integrated = find_devices("vulkan", "all")
    assert (card.id, card.hardware.model, card.is_gpu, card.is_cuda) == ("vulkan0", f"{RADEON}, Vulkan", True, False)
    assert discovery.adapter_of(integrated).info["device"] == IRIS
    assert list(map(device_in_worker, find_device_refs("vulkan", "1"))) == [integrated]
    with pytest.raises(FatalError, match="no GPU 2; Vulkan sees 2"):
        find_devices("vulkan", "2")
    machine(IRIS)
    for lost in (card, integrated):
        with pytest.raises(FatalError) as stop:
            discovery.adapter_of(lost)
        assert stop.value.exit_code is ExitCode.UNFIT
    machine(MESA)
    assert find_devices("vulkan") == [Device("vulkan", Hardware(f"{MESA}, software Vulkan"))]
    assert not find_device_refs("vulkan", None)[0].is_gpu
    with pytest.raises(vulkan.NoVulkan, match="Vulkan finds no GPU"):
        find_devices("vulkan", "0")


def test_auto_means_vulkan_only_for_a_gpu_that_is_not_nvidias(machine, monkeypatch):
    for names, cards, meant in [
        ([], [], "auto"),
        ([MESA], [], "auto"),
        ([IRIS], [H100], "auto"),
        ([IRIS], [], "vulkan"),
    ]:
        machine(*names, cards=cards)
        assert (resolve_backend("auto"), resolve_backend("cpu")) == (meant, "cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert resolve_backend("auto") == "auto"


def test_what_is_missing_is_named(machine, monkeypatch):
    def refusal():
        with pytest.raises(FatalError, match="nothing was checked") as stop:
            find_devices("vulkan")
        assert stop.value.exit_code is ExitCode.NOTHING_CHECKED
        return str(stop.value)

    monkeypatch.setattr(vulkan, "_enumerate", vulkan._enumerate.__wrapped__)
    monkeypatch.setitem(sys.modules, "wgpu", None)
    assert "pip install wgpu" in refusal()
    machine()
    monkeypatch.setattr(vulkan, "LOADER", "libc.so.6")
    assert "mesa-vulkan-drivers" in refusal()
    monkeypatch.setattr(vulkan, "LOADER", "libabsent.so")
    assert "libvulkan1" in refusal()


@pytest.mark.parametrize(
    ("adapters", "cards", "reason"),
    [
        ([IRIS, MESA], [H100], "Vulkan lists no"),
        ([H100, H100], [H100], "does not tell"),
        ([H100], [H100, H100], "does not tell"),
        ([H100], [], "does not tell"),
    ],
)
def test_no_adapter_is_taken_for_a_card_that_it_may_not_be(machine, h100, adapters, cards, reason):
    machine(*adapters, cards=cards)
    with pytest.raises(vulkan.NoVulkan, match=reason):
        discovery.vulkan_device_of(h100)


def test_a_card_under_vulkan_has_its_own_baselines_commands_and_partner(machine, h100):
    machine(RADEON, H100, cards=[H100])
    same = discovery.vulkan_device_of(h100)
    assert same.id == "vulkan1"
    assert file_name(same.hardware) != file_name(Hardware(H100))
    with pytest.raises(vulkan.NoVulkan, match="MIG"):
        discovery.vulkan_device_of(replace(h100, hardware=Hardware(H100, "1g.10gb")))
    settings = Settings(Level.DEEP, 0, None, None, None, ("mine",))
    assert "test --device=vulkan --gpus=1 --level=deep" in settings.replay_command("test", same)
    for_vulkan, for_cuda = settings.refresh_command(h100, same).split(" && ")
    assert for_vulkan.endswith("refresh --device=vulkan --gpus=1 --level=deep")
    assert for_cuda.endswith("refresh --kernels=mine --level=deep")
    assert pair_devices([h100, replace(same, index=None)], [same])[0] == (None, same)


def test_vulkan_tries_its_own_mutants_and_no_others(cpu, h100):
    software = Device("vulkan", Hardware(MESA))
    mutants = [Mutant("toy", "fault", Kind.RACE, None, on) for on in (None, "cpu", "cuda", "vulkan")]
    tried = [[mutant.backend for mutant in mutants if mutant.is_run_with(device)] for device in (cpu, h100, software)]
    assert tried == [[None, "cpu"], [None, "cpu", "cuda"], ["vulkan"]]


def test_software_is_judged_as_such_and_is_no_gpu(small_suite, tmp_path, monkeypatch):
    require("Vulkan")
    if vulkan.gpu_adapters():
        monkeypatch.setenv("VK_LOADER_DRIVERS_SELECT", "*lvp*")
    monkeypatch.setenv("WRONG", "planted")
    ended, run = small_suite(TESTS, "--device=vulkan"), read_run(tmp_path / "out")
    assert "FAILED on vulkan-software (exit 1); no GPU was judged" in ended.stdout
    assert "[vulkan-software]' --device=vulkan --level=standard" in ended.stdout
    assert "XDG_RUNTIME_DIR" not in ended.stdout
    assert names_in(run) == ["test_vulkan[vulkan-software]"]
    assert run.stack["vulkan"].startswith("Mesa")
    assert [(pair.old.verdict, pair.new.verdict) for pair in pair_tests(run, run)] == [(Verdict.FAILED,) * 2]
    ended = small_suite(TESTS, "--device=vulkan", "-m", "gpu")
    assert ended.returncode == ExitCode.NOTHING_CHECKED
    assert "only a software driver" in ended.stdout


def test_a_gpu_of_another_maker_satisfies_the_main_job(run_on):
    run = run_on([MESA, RADEON])
    assert names_in(run) == ["test_vulkan[vulkan0]"]
    assert headline(run) == "gpuconform: CONFORMS on vulkan0 (exit 0)"


def test_an_nvidia_card_is_judged_through_vulkan_too_or_the_run_says_why_not(run_on):
    run = run_on([H100], "--level=deep", "--gpus=all", more=WITH_CUDA)
    assert names_in(run) == ["test_sound[cuda0]", "test_sound[cuda1]", "test_vulkan[vulkan0]"]
    assert headline(run) == "gpuconform: CONFORMS on cuda0, cuda1, vulkan0 (exit 0)"
    (line,) = [line for line in verdict_lines(run) if line.startswith("Left out")]
    assert "Vulkan on cuda0: Vulkan lists no NVIDIA L4" in line


def test_the_advised_refresh_leaves_out_a_backend_that_measured_nothing(small_suite, tmp_path):
    (tmp_path / "machine.py").write_text(MACHINE.format(infos=[info_of(H100)]) + WITH_CUDA)
    measuring = """
    def test_memory(gate, check):
        from gpuconform.results.baselines.gate import ALLOCATOR
        check(gate.memory("case", 2**20, ALLOCATOR))
    """
    ended = small_suite(TESTS + measuring, "-p", "machine", "-n0", "-m", "gpu", "--gpus=all")
    run = read_run(tmp_path / "out")
    assert ended.returncode == ExitCode.CONFORMS, ended.stdout
    assert [device.id for device in run.devices] == ["cuda0", "cuda1", "vulkan0"]
    assert run.refresh_command.endswith("baseline refresh --gpus=0,1")
    assert "vulkan" not in run.refresh_command.partition("baseline refresh")[2]


def test_only_auto_above_the_smoke_level_adds_vulkan_to_cuda():
    def adds(device, level):
        unset = dict.fromkeys(("out", "baselines", "recording", "require_baseline", "resume"))
        option = SimpleNamespace(device=device, level=level, seed=0, kernels=[], **unset)
        return read_settings(SimpleNamespace(option=option), writes_results=False).all_backends

    assert all([adds("auto", "standard"), adds("auto", "deep")])
    assert not any([adds("auto", "smoke"), adds("cuda", "deep")])
