"""`gpuconform vram` fetches the configuration of a model that is named by its id on the hub."""

import pytest

from gpuconform.workloads.vram.command.user_config import read_config

pytestmark = pytest.mark.hub


def test_a_hub_id_is_fetched():
    assert read_config("distilbert/distilgpt2").settings["n_layer"] == 6
