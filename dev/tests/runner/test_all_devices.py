"""A test of all devices runs once, when every other test has ended."""

from types import SimpleNamespace

import pytest

from gpuconform.device.discovery import DeviceRef
from gpuconform.results.record import read_run
from gpuconform.runner.collection import input_options
from gpuconform.runner.settings import SETTINGS, Settings
from gpuconform.runner.workers.controller import wants_workers

TESTS = """
    import time
    def log(text):
        with open("log", "a") as file:
            print(text, file=file)

    @pytest.mark.all_devices
    def test_together(check):
        log("together")
        check(Finding("sound"))

    @pytest.mark.over(number=lambda device, level: ["a", "b"])
    def test_apart(number, device, check):
        time.sleep(0.3 * device.index)
        if (device.index, number) == (1, "a"):
            {mishap}
        log("apart")
        check(Finding("sound"))
"""


@pytest.mark.parametrize(
    ("mishap", "options", "apart"),
    [("os._exit(1)", [], 3), ("os._exit(1)", ["--max-worker-restart=0"], 2), ("assert False", ["-x"], 2)],
)
def test_it_waits_for_the_other_devices_however_those_end(mishap, options, apart, small_suite, tmp_path):
    assert small_suite(TESTS.format(mishap=mishap), "--cpu-devices=2", *options).returncode == 1
    assert (tmp_path / "log").read_text().split() == ["apart"] * apart + ["together"]
    together = [test for test in read_run(tmp_path / "out").tests if "together" in test.id]
    assert [(test.device, test.verdict) for test in together] == [("cpu0", "conforms")]


def test_its_commands_name_all_its_gpus_and_its_replay_needs_no_workers(h100):
    refs = (DeviceRef(2, "GPU-2"), DeviceRef(5, "GPU-5"))
    settings = Settings("standard", 0, None, None, None, (), all_devices=refs)
    hook = SimpleNamespace(pytest_gpuconform_replay_option=lambda item: [])
    item = SimpleNamespace(config=SimpleNamespace(hook=hook, stash={SETTINGS: settings}), get_closest_marker=str)
    card = type(h100)("cuda", h100.hardware, 2, "GPU-2")
    words = settings.replay_command("test", card, input_options(item)).split()
    assert [word for word in words if word.startswith("--gpus")] == ["--gpus=2,5"]

    option = SimpleNamespace(usepdb=False, trace=False, capture="fd", gpus="2,5")
    for argument, expected in (("tests/test_a.py::test_b[cuda2-copy]", False), ("tests/test_a.py", True)):
        assert (
            wants_workers(SimpleNamespace(option=option, args=[argument], getoption=lambda *_, **__: None)) is expected
        )
