"""Finding devices, and registering subjects."""

import pytest
import torch

import gpuconform
from gpuconform.core.outcomes import FatalError
from gpuconform.device import discovery
from gpuconform.operators import subjects


@pytest.fixture
def pci_card(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(discovery.nvml, "gpu_count", lambda: 0)
    monkeypatch.setattr(discovery, "PCI_DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def plug_in(vendor, device_class):
        (tmp_path / "0000").mkdir()
        (tmp_path / "0000" / "vendor").write_text(f"{vendor}\n")
        (tmp_path / "0000" / "class").write_text(f"{device_class}\n")

    return plug_in


def test_a_card_that_cuda_cannot_reach_is_an_error_and_not_a_cpu_run(pci_card):
    pci_card("0x10de", "0x030200")
    with pytest.raises(FatalError, match="has an NVIDIA card") as stop:
        discovery.find_devices()
    assert stop.value.exit_code == 7
    assert [device.id for device in discovery.find_devices("cpu")] == ["cpu"]


@pytest.mark.parametrize(("vendor", "device_class"), [("0x1002", "0x030000"), ("0x10de", "0x068000")])
def test_other_pci_devices_leave_the_cpu(pci_card, vendor, device_class):
    pci_card(vendor, device_class)
    assert [device.id for device in discovery.find_devices()] == ["cpu"]


@pytest.mark.parametrize(
    ("keywords", "problem"),
    [
        ({"name": "my kernel"}, "subject name"),
        ({"dtypes": [torch.int8]}, "dtypes"),
        ({"devices": "cpu"}, "devices"),
        ({}, "twice"),
    ],
)
def test_a_bad_registration_names_its_cause(monkeypatch, keywords, problem):
    monkeypatch.setattr(subjects, "_registry", {})
    sound = {"name": "mine", "dtypes": [torch.float32], "devices": ["cpu"]}
    gpuconform.conv2d(**sound)(torch.conv2d)
    with pytest.raises(ValueError, match=problem):
        gpuconform.conv2d(**sound | keywords)(torch.conv2d)
