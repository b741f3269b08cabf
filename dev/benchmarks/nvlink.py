"""Prints what NVML says of each GPU's NVLinks and routes, how long that takes, and the findings that follow."""

import time

import pynvml as nv

from gpuconform.device import attributes, nvml
from gpuconform.health.nvlink import nvlink
from gpuconform.health.recording import Recording
from gpuconform.health.sensors import Recorder, error_name


def answer(function, *arguments):
    try:
        return function(*arguments)
    except nv.NVMLError as error:
        return error_name(error)


for index in range(nvml.gpu_count()):
    recorder = Recorder(index, recording := Recording())
    for _ in range(2):
        began = time.perf_counter()
        recorder.sample(everything=True)
        print(f"{recording.name}: all sensors read in {time.perf_counter() - began:.2f} s")
    recorder.close()
    for name, reading in recording.samples[-1].items():
        if name.startswith("nvlink"):
            print(f"  {name}: {reading}")
    gpu, uuid, links = nv.nvmlDeviceGetHandleByIndex(index), recording.uuid, range(nvml.MAX_NVLINKS)
    print("  GetNvLinkState:", *(answer(nv.nvmlDeviceGetNvLinkState, gpu, link) for link in links))
    print("  remote device type:", *(answer(nv.nvmlDeviceGetNvLinkRemoteDeviceType, gpu, link) for link in links))
    fields = nv.nvmlDeviceGetFieldValues(gpu, [(nvml.NVLINK_STATE_FIELD, link) for link in links])
    print("  state field:", *(f"error{one.nvmlReturn}" if one.nvmlReturn else one.value.uiVal for one in fields))
    print(f"  at {nvml.pci_address(uuid)}, {attributes.slot_link(uuid)}, NVSwitch: {nvml.has_nvswitch(uuid)}")
    print(f"  compute mode: {nvml.board_value('ComputeMode', uuid)}")
    print("  findings:", list(nvlink(recording)) or "none")
