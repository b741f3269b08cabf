"""Forward passes of VGG-19 and AlexNet. Exercises each subject on activations that it has made itself."""

import pytest

from gpuconform.operators.conv2d.subjects import subjects
from gpuconform.workloads.networks.cases import network_cases
from gpuconform.workloads.networks.judgement import check_forward_pass

pytestmark = pytest.mark.workload("conv")


def networks(device, level, weights_files):
    return network_cases(weights_files, device, level)


@pytest.mark.over(subject=subjects, case=networks)
def test_every_layer_is_within_its_bounds(subject, case, device, seed, check, network_note):
    findings, remark = check_forward_pass(subject, case, device, seed)
    network_note(remark)
    check(findings)
