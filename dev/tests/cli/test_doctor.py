"""The doctor, on described machines, and on libraries that break as they load."""

import json
import shlex
import sys
from dataclasses import replace

import pytest
from commands import run_command
from packaging.requirements import Requirement
from replayed_nvml import Library, card

from gpuconform.core.outcomes import FatalError
from gpuconform.device import cache
from gpuconform.device.architectures import architecture_of
from gpuconform.device.discovery import Device, Hardware
from gpuconform.doctor import examination, questions
from gpuconform.doctor.machine import Machine, requirements
from gpuconform.doctor.questions import Answer, ask
from gpuconform.health import processes
from gpuconform.health.recording import Recording
from gpuconform.results.baselines.storage import expected_entries
from gpuconform.runner.suite import ROOT

H100 = {"model": "NVIDIA H100 80GB HBM3", "power_limit_w": 700}
SHIPPED = next(iter(expected_entries([ROOT / "baselines"], Device("cuda", Hardware(**H100), 0)).values()))
SOUND = {
    "nvml": {"driver": "580.1", "count": 1},
    "driver": {"cuda": 13, "status": 0, "uuids": ["GPU-0"]},
    "torch": {"version": "2.11.0+cu130", "cuda": "13.0"},
    "devices": [{"kind": "cuda", "hardware": H100, "index": 0, "uuid": "GPU-0"}],
    "vulkan": {"gpus": 1, "adapters": ["NVIDIA H100 80GB HBM3, Vulkan"]},
    "stack": SHIPPED.source.stack,
    **dict.fromkeys(("cupy", "cuda.bindings", "cuda.core", "nvrtc", "cudnn", "numba", "wgpu")),
}
INSTALLED = {"torch": "2.11.0", "cupy-cuda13x": "14.2.0", "cuda-bindings": "13.0.3", "rich": "14.0"}
REQUIRED = ("torch>=2.11", "rich>=13.7", "cupy-cuda13x>=14.0; extra == 'cuda13'", "torch==2.13.0; extra == 'dev'")
UNLOADED = {"nvml": "NVMLError_LibraryNotFound: NVML Shared Library Not Found", "driver": "OSError: libcuda.so.1"}
NOTHING = {"cuda": 13, "status": 100, "uuids": []}


def machine(installed=(), pci=1, visible=None, **changes):
    """Describe a machine. An answer that is a string is an error, and a version of None a missing package."""
    answers = {name: Answer(error=v) if isinstance(v, str) else Answer(v) for name, v in (SOUND | changes).items()}
    versions = {name: version for name, version in (INSTALLED | dict(installed)).items() if version}
    return Machine(answers, versions, REQUIRED, pci, visible)


@pytest.fixture(autouse=True)
def equipped(monkeypatch, tmp_path):
    monkeypatch.setattr(examination.shutil, "which", lambda name: "/usr/bin/sbatch")
    monkeypatch.setattr(examination, "cache_dir", cache.cache_dir.__wrapped__)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def concluded(described):
    return examination.conclude(described, {"cuda0": Recording(**card())})


def test_a_sound_machine_has_no_finding():
    result = concluded(machine())
    assert (result.findings, result.exit_code) == ((), 0)


@pytest.mark.parametrize(
    ("changes", "code", "message", "step"),
    [
        ({"torch": {"version": "2.13.0+cpu", "cuda": None}, "cupy": "gone"}, 7, "without CUDA", "venv"),
        ({"torch": {"version": "2.10.0", "cuda": "13.0"}}, 7, "needs torch>=2.11", "venv"),
        ({"torch": "OSError: libcudnn.so.9"}, 7, "libcudnn", "venv"),
        ({"driver": SOUND["driver"] | {"cuda": 12}, "devices": "too old"}, 7, "supports CUDA 12", "a CUDA 12 build"),
        ({"devices": "no kernel image"}, 7, "no kernel image", "venv"),
        ({"stack": "RuntimeError: cuDNN version"}, 7, "cuDNN version", "LD_LIBRARY_PATH"),
        ({"cupy": "gone", "installed": {"cupy-cuda13x": None}}, 7, "CuPy", "pip install 'cupy-cuda13x>=14.0'"),
        ({"cupy": "broken"}, 7, "broken", "--force-reinstall --no-deps 'cupy-cuda13x>=14.0'"),
        ({"installed": {"cupy-cuda12x": "14.0"}}, 0, "cupy-cuda12x does not", "uninstall cupy-cuda12x cupy-cuda13x"),
        ({"cuda.core": "gone", "nvrtc": "gone"}, 7, "cuda-core", "pip install cuda-core"),
        ({"cuda.core": "gone", "installed": {"cuda-bindings": None}}, 7, "not installed", "'cuda-bindings==13.*'"),
        ({"nvrtc": "gone", "installed": {"cuda-bindings": "12.9.4"}}, 7, "12.9.4 does not", "'cuda-bindings==13.*'"),
        ({"cuda.bindings": "broken", "cuda.core": "broken"}, 7, "cuda-bindings", "--no-deps cuda-bindings==13.0.3"),
        ({"nvrtc": "broken", "installed": {"nvidia-cuda-nvrtc": "13.0.48"}}, 7, "NVRTC", "nvrtc==13.0.48"),
        ({"nvrtc": "gone"}, 7, "NVRTC", "pip install 'nvidia-cuda-nvrtc==13.0.*'"),
        ({"cudnn": "gone"}, 0, "frontend", "pip install nvidia-cudnn-frontend"),
        ({"installed": {"rich": None}}, 7, "rich is not installed", "pip install 'rich>=13.7'"),
        ({"installed": {"rich": "12.0"}}, 0, "rich is 12.0", "pip install 'rich>=13.7'"),
        ({"wgpu": "gone", "vulkan": "gone"}, 0, "wgpu", "pip install wgpu"),
        ({"vulkan": "the Vulkan loader is missing"}, 0, "loader", "apt install libvulkan1"),
        ({"vulkan": {"gpus": 0}}, 0, "Vulkan lists no GPU", "graphics"),
        (UNLOADED, 7, "on the PCI bus, but no driver", "ubuntu-drivers"),
        (UNLOADED | {"pci": 0, "vulkan": {"gpus": 0}}, 5, "no NVIDIA GPU", "lspci"),
        ({"nvml": "NVMLError_LibRmVersionMismatch: ", "driver": NOTHING, "pci": 0}, 7, "do not match", "Reboot"),
        ({"driver": NOTHING | {"status": 802}}, 7, "error 802", "fabricmanager"),
        ({"driver": UNLOADED["driver"]}, 7, "CUDA cannot use it", "compute"),
        ({"driver": NOTHING, "visible": ""}, 5, "hides every GPU", "unset"),
        ({"driver": NOTHING, "visible": "9"}, 5, "hides every GPU", "unset"),
        ({"devices": [SOUND["devices"][0] | {"hardware": {"model": "L4"}}]}, 0, "baseline for L4", "refresh --gpus=0"),
        ({"stack": SHIPPED.source.stack | {"torch": "2.14.1"}}, 0, "on this stack", "refresh --gpus=0"),
    ],
)
def test_each_gap_is_named_once_with_what_mends_it(changes, code, message, step):
    result = concluded(machine(**changes))
    (finding,) = [one for one in result.findings if one.severity != "note"] or result.findings
    assert (result.exit_code, message in finding.message, step in finding.next_step) == (code, True, True), finding
    commands = " ".join(finding.next_step.split("`")[1::2]).replace(sys.executable, "")
    assert "torch" not in commands
    assert "gpuconform[" not in commands


@pytest.mark.parametrize("version", ["1.3.1", "0.4.2"])
def test_a_cuda_core_that_does_not_fit_is_replaced_by_another_and_the_bindings_stay(version):
    described = machine({"cuda-core": version}, **{"cuda.core": "ImportError", "nvrtc": "ImportError"})
    findings = concluded(replace(described, requirements=requirements())).findings
    (step,) = [finding.next_step for finding in findings if finding.topic == "compiler"]
    *command, wanted = shlex.split(step.strip("`"))
    assert (command[1:], Requirement(wanted).name) == (["-m", "pip", "install"], "cuda-core")
    assert list(Requirement(wanted).specifier.filter([version, "1.2.2"])) == ["1.2.2"]


def test_a_card_that_is_too_old_is_not_blamed_on_torch():
    with pytest.raises(FatalError) as stop:
        architecture_of((7, 0))
    (finding,) = concluded(machine(devices=str(stop.value))).findings
    assert (finding.severity, "sm_70" in finding.message, "torch" in finding.next_step) == ("critical", True, False)


def test_a_gpu_whose_sensors_are_out_of_reach_is_not_ready():
    for changes in ({"nvml": UNLOADED["nvml"]}, UNLOADED | {"pci": 0}):
        result = examination.conclude(machine(**changes), {})
        assert (result.exit_code, result.findings[0].severity) == (6, "unknown")


def test_an_unwritable_cache_and_a_missing_slurm_change_nothing(monkeypatch, tmp_path):
    (tmp_path / "cache").touch()
    monkeypatch.setattr(examination.shutil, "which", lambda name: None)
    result = concluded(machine())
    assert [(one.topic, one.severity) for one in result.findings] == [("cache", "warning"), ("Slurm", "note")]
    assert result.exit_code == 0


def test_the_command_reads_every_card_and_its_json_replays(monkeypatch):
    monkeypatch.setattr(examination, "ask", lambda names: machine(nvml=SOUND["nvml"] | {"count": 2}).answers)
    monkeypatch.setattr(examination, "describe_machine", lambda answers: Machine(answers, INSTALLED, REQUIRED, 2, "1"))
    monkeypatch.setattr(examination, "WATCHED_S", 0)
    monkeypatch.setattr(processes, "_on_the_host", lambda: True)
    Library([card({"rows_failed": 1}, {}, uuid="GPU-1"), card()]).install(monkeypatch.setattr)
    result = run_command("doctor", "--json")
    saved = json.loads(result.stdout)
    assert (result.exit_code, saved["exit_code"], list(saved["gpus"])) == (7, 7, ["nvml0", "cuda0"])

    Library(saved["gpus"].values()).install(monkeypatch.setattr)
    lines = run_command("doctor").stdout.splitlines()
    assert "Device         cuda0: NVIDIA H100 80GB HBM3, GPU-0, 31 °C, limit 700 W" in lines
    assert "Health         critical: nvml0, spare memory: a faulty row could not be remapped" in lines
    assert lines[-1] == "gpuconform doctor: NOT READY (exit 7); 1 critical"


@pytest.fixture
def libraries(tmp_path, monkeypatch):
    def having(**sources):
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")

    return having


KILLED = "import os; os.kill(os.getpid(), 9)"


def test_a_library_that_crashes_costs_only_its_own_answer(libraries):
    libraries(torch="class version: cuda = '13.0'\n__version__ = '9'", cupy=KILLED, cudnn="raise OSError('a\\nb')")
    assert ask(["torch", "cupy", "cudnn"]) == {
        "torch": Answer({"version": "9", "cuda": "13.0"}),
        "cupy": Answer(error="it ended the process with signal 9"),
        "cudnn": Answer(error="OSError: a b"),
    }


@pytest.mark.parametrize(("source", "error"), [("import nowhere", "ModuleNotFoundError"), (KILLED, "it ended")])
def test_what_needs_a_broken_torch_is_not_asked(source, error, libraries):
    libraries(torch=source)
    ((name, answer),) = ask(["torch", "stack"]).items()
    assert (name, answer.error[: len(error)]) == ("torch", error)


def test_a_library_that_hangs_is_given_up(libraries, monkeypatch):
    libraries(torch="import time; time.sleep(600)")
    monkeypatch.setattr(questions, "MAX_WAIT_S", 0.3)
    assert ask(["torch"]) == {"torch": Answer(error="no answer in 0.3 s")}


@pytest.mark.fresh_python
def test_the_doctor_starts_without_pynvml(libraries, cli):
    libraries(pynvml="raise ModuleNotFoundError('no pynvml', name='pynvml')")
    result = cli("doctor")
    assert (result.returncode, "pip install --force-reinstall nvidia-ml-py" in result.stdout) == (7, True)
