"""The collectives' data, bandwidths and routes, and the rule for a slow pair, on made-up nodes."""

import runpy
from types import SimpleNamespace

import pytest
import torch

from gpuconform.core.levels import Level
from gpuconform.core.outcomes import FatalError, NotApplicable, NotRun
from gpuconform.device import attributes, nvml
from gpuconform.device.discovery import DeviceRef
from gpuconform.workloads.collectives import group
from gpuconform.workloads.collectives.cases import Operation, compared_sizes, swept_sizes, timed_sizes
from gpuconform.workloads.collectives.judgement import Links
from gpuconform.workloads.collectives.node import Node
from gpuconform.workloads.collectives.rank import RankResult
from gpuconform.workloads.collectives.words import Exchange


def gpus(*indexes):
    return Node.of([DeviceRef(index, f"GPU-{index}") for index in indexes], None)


@pytest.fixture
def machine(monkeypatch):
    """Describes eight GPUs, four to a CPU: those on a switch, the bridged pairs, and each slot's lanes."""

    def describe(switched=(), bridged=(), lanes=(16,) * 8):
        def number(uuid):
            return int(uuid[-1])

        monkeypatch.setattr(nvml, "model", lambda uuid: "H100")
        monkeypatch.setattr(nvml, "pci_address", lambda uuid: f"0000:0{uuid[-1]}:00.0")
        monkeypatch.setattr(nvml, "has_nvswitch", lambda uuid: number(uuid) in switched)
        monkeypatch.setattr(nvml, "are_nvlinked", lambda a, b: {number(a), number(b)} in bridged)
        monkeypatch.setattr(nvml, "common_ancestor", lambda a, b: 40 if number(a) // 4 == number(b) // 4 else 50)
        monkeypatch.setattr(attributes, "slot_link", lambda uuid: attributes.pcie_link(32, lanes[number(uuid)]))

    return describe


def slow_among(node, time_us):
    """Returns the failures on a node whose copies take `time_us(sender, receiver)`."""
    ranks = SimpleNamespace(node=node, describe=str)
    ranks.exchange = lambda one: (one, {0: RankResult(time_us(*one.pair), None, None)})
    findings = Links(ranks, print, print, print).pairs_among_peers(*compared_sizes(None, Level.SMOKE, node))
    return [finding.failure for finding in findings if finding.failure]


def test_a_slow_gpu_on_a_switch_is_named_even_if_it_has_lost_all_its_links(machine):
    machine(switched=range(7))
    assert slow_among(gpus(*range(8)), lambda a, b: 700 + 5 * a + 5 * b) == []
    (failure,) = slow_among(gpus(*range(8)), lambda a, b: 9000 if 7 in (a, b) else 700)
    assert failure.startswith("14 of 56 pairs by NVLink are slow")
    assert failure.endswith("All of them include rank 7 (cuda7)")
    (failure,) = slow_among(gpus(2, 4, 6), lambda a, b: 1000 if 1 in (a, b) else 700)
    assert failure.endswith("All of them include rank 1 (cuda4)")
    (failure,) = slow_among(gpus(0, 1), lambda a, b: 1000 if a else 700)
    assert failure.endswith(": rank 1 (cuda1) to rank 0 (cuda0) at 268.44 GB/s")


def test_pairs_are_compared_only_with_those_joined_in_the_same_way(machine):
    bridges = [{0, 1}, {2, 3}, {4, 5}, {6, 7}]
    machine(bridged=bridges, lanes=[16] * 7 + [4])

    def healthy(a, b):
        return 1000 if {a, b} in bridges else (6000 if a // 4 == b // 4 else 15000) * (4 if 7 in (a, b) else 1)

    assert slow_among(gpus(*range(8)), healthy) == []
    for pair, route in (({2, 3}, "NVLink"), ({0, 2}, "PCIe through one CPU"), ({0, 4}, "PCIe through two CPUs")):
        (failure,) = slow_among(gpus(*range(8)), lambda a, b, pair=pair: healthy(a, b) * (2 if {a, b} == pair else 1))
        assert failure.startswith("2 of ")
        assert f"by {route} are slow" in failure
    with pytest.raises(NotApplicable, match="too few pairs"):
        slow_among(gpus(0, 2), healthy)


def test_a_pair_that_is_slow_only_for_a_while_passes(machine):
    machine(switched=range(8))
    disturbed = iter([5000] * 6)
    assert slow_among(gpus(0, 1, 2), lambda a, b: next(disturbed, 700) if (a, b) == (0, 2) else 700) == []


def test_other_gpus_have_other_baselines_and_a_lost_bridge_changes_the_case(machine):
    def key_and_case(node):
        (sizes,) = timed_sizes(None, Level.STANDARD, node)
        return sizes.id, Links(SimpleNamespace(node=node), print, print, print).timed_case(Operation.COPY, sizes)

    machine(bridged=[{0, 1}])
    keys = [key_and_case(gpus(*chosen))[0] for chosen in ((0, 1), (0, 2), (0, 1, 2))]
    bridged = key_and_case(gpus(0, 1))
    machine()
    assert len(set(keys)) == 3
    assert [old == new for old, new in zip(bridged, key_and_case(gpus(0, 1)), strict=True)] == [True, False]


def test_ranks_see_all_gpus_and_no_setting_steers_them_round_nvlink(machine, monkeypatch):
    machine(bridged=[{0, 1}])
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    assert group._variables(gpus(0, 2)) == {**group.VARIABLES, "CUDA_VISIBLE_DEVICES": "GPU-0,GPU-2"}
    assert group._variables(gpus(0, 1)).items() >= {"NCCL_P2P_DISABLE": "0", "NCCL_P2P_LEVEL": "NVL"}.items()


def test_nodes_whose_links_cannot_be_tested(monkeypatch):
    monkeypatch.setattr(nvml, "board_value", lambda name, uuid: 3 if uuid == "GPU-2" else 0)
    for node, reason in (
        (gpus(0), NotApplicable),
        (Node.of([DeviceRef(0, "MIG-0"), DeviceRef(1, "MIG-1")], None), NotApplicable),
        (gpus(0, 2), NotRun),
    ):
        with pytest.raises(reason):
            node.require_links()
    gpus(0, 1).require_links()
    Node.of([DeviceRef(0, "GPU-0")], ranks=1).require_links()


@pytest.mark.parametrize(
    ("ranks", "devices", "backend"),
    [(1, [DeviceRef()], "cpu"), (17, [DeviceRef()], "cpu"), (2, gpus(0).gpus, "auto"), (2, [DeviceRef()], "vulkan")],
)
def test_a_number_of_ranks_that_does_not_fit_is_refused(ranks, devices, backend, root):
    check = runpy.run_path(root / "fixtures" / "collectives.py")["pytest_gpuconform_check_options"]
    with pytest.raises(FatalError, match="--ranks"):
        check(SimpleNamespace(option=SimpleNamespace(ranks=ranks)), devices, backend, False)


def test_bus_bandwidth_is_that_of_nccl_tests():
    rates = [operation.bus_gb_per_s(250_000_000, ranks=4, time_us=10_000) for operation in Operation]
    assert dict(zip(Operation, rates, strict=True)) == pytest.approx(
        {"copy": 100, "all-reduce": 150, "all-gather": 75, "reduce-scatter": 75, "all-to-all": 75}
    )


def test_gpus_exchange_from_one_word_to_256_mib():
    (sizes,) = swept_sizes(None, Level.STANDARD, gpus(*range(8)))
    assert (sizes.id, sizes.words[0], 4 * sizes.words[-1]) == ("8ranks", 1, 2**28)


def test_words_differ_by_sender_position_and_exchange_and_use_every_bit():
    positions = torch.arange(2**26 - 2000, 2**26, dtype=torch.int32)
    exchanges = [Exchange(Operation.COPY, 8, 2**26, salt) for salt in (1, 2)]
    words = torch.cat([exchange.sent(sender, positions) for exchange in exchanges for sender in range(8)])
    assert len(words.unique()) == len(words)
    assert all(0.45 < (words >> bit & 1).float().mean() < 0.55 for bit in range(32))
