"""A torch that was built for ROCm. None is installed, so its version and its answers are stand-ins."""

import sys

import pytest
import torch

from gpuconform.core.outcomes import FatalError
from gpuconform.device import discovery


@pytest.fixture(params=[True, False], ids=["with a GPU", "without"])
def rocm(monkeypatch, request):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: request.param)
    monkeypatch.setattr(discovery.driver, "visible_uuids", list)
    monkeypatch.setattr(discovery, "_has_nvidia_card", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize("find", [discovery.find_device_refs, discovery.find_devices])
def test_the_cpu_is_judged_only_when_asked_for(rocm, find, monkeypatch):
    for choice in ("auto", "cuda"):
        with pytest.raises(FatalError, match="is for ROCm") as stop:
            find(choice, None)
        assert stop.value.exit_code == 5
    assert [found.is_gpu for found in find("cpu", None)] == [False]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert [found.is_gpu for found in find("auto", None)] == [False]


@pytest.mark.parametrize("hip", ["7.0", None])
def test_the_build_is_known_without_importing_it(hip, tmp_path, monkeypatch):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("raise ImportError")
    (tmp_path / "torch" / "version.py").write_text(f"__version__ = '2.11.0+git1'\nhip = {hip!r}")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("torch", "torch.version"):
        monkeypatch.delitem(sys.modules, name)
    assert discovery._torch_has_rocm() == bool(hip)
