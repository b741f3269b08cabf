"""The memory of our own kernels' workloads. Sees what passes through torch's allocator, and nothing else.

The host counts those bytes, so no fault of a card can change them.
"""

import pytest

from gpuconform.built_in import our_convolutions
from gpuconform.workloads import conv_workspace
from gpuconform.workloads.decode import memory as decode
from gpuconform.workloads.spiking.checks import memory as spiking


@pytest.mark.backends("cuda")
@pytest.mark.workload("conv", suspect="library")
@pytest.mark.over(subject=our_convolutions, case=conv_workspace.metered_cases)
def test_a_convolution_stays_within_its_declared_workspace(subject, case, device, check):
    check(conv_workspace.within_workspace(subject, case, device))


@pytest.mark.workload("qgemm", suspect="library")
@pytest.mark.over(case=decode.metered_cases)
def test_a_decoder_holds_only_its_state(case, device, check):
    check(decode.holds_only_its_state(case, device))


@pytest.mark.alone
@pytest.mark.workload("qgemm", suspect="library")
@pytest.mark.over(case=decode.largest_cases)
def test_a_decoder_stays_within_the_room_that_it_asks_for(case, device, check):
    check(decode.peak_within_estimate(case, device))


@pytest.mark.workload("spiking", suspect="library")
@pytest.mark.over(network=spiking.metered_networks)
def test_a_network_holds_only_its_state(network, device, check):
    check(spiking.holds_only_its_state(network, device))
