"""The hooks that make pytest a conformance runner. The suite's conftest.py loads them."""

from collections.abc import Generator

import pytest

from gpuconform import vram
from gpuconform.device import nvml
from gpuconform.measure import fresh
from gpuconform.outcomes import Stop
from gpuconform.runner import collection, evidence
from gpuconform.runner.audit import Audit
from gpuconform.runner.settings import SETTINGS, add_options, read_settings

LISTING_OPTIONS = ("collectonly", "showfixtures", "show_fixtures_per_test", "setuponly", "setupplan")


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    if config.option.help or config.option.markers:
        return
    config.option.keyword = collection.spellable(config.option.keyword)
    controls = not hasattr(config, "workerinput") and not any(config.getoption(o, False) for o in LISTING_OPTIONS)
    if controls and _may_measure_gpu_memory(config):
        fresh.start_spares(vram.FRESH_PROCESSES, vram.SLOW_IMPORTS)
        config.add_cleanup(fresh.end_spares)
    try:
        config.stash[SETTINGS] = settings = read_settings(config)
    except Stop as stop:
        pytest.exit(str(stop), stop.exit_code)
    if controls:
        config.pluginmanager.register(Audit(settings), "gpuconform-audit")


def _may_measure_gpu_memory(config: pytest.Config) -> bool:
    only_other_files = all(".py" in argument and "vram" not in argument for argument in config.args)
    here = config.option.device != "cpu" and not config.getoption("numprocesses", None)
    return here and not only_other_files and nvml.gpu_count() > 0


def pytest_report_header(config: pytest.Config) -> list[str]:
    return [f"gpuconform: {device.id} is {device.hardware}" for device in config.stash[SETTINGS].devices]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    collection.parametrize(metafunc, metafunc.config.stash[SETTINGS])


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None]:
    # A claim with no case at this level leaves a placeholder, which is not a test.
    items[:] = everything = [item for item in items if collection.claim_of(item)]
    for item in items:
        item.extra_keyword_matches.add(collection.spellable(item.name))
    yield
    if mode := config.stash[SETTINGS].recording:
        items[:] = collection.for_recording(everything, items, mode)
    claims = filter(None, map(collection.claim_of, items))
    if not any(claim.workload == "vram" and claim.device.is_gpu for claim in claims):
        fresh.end_spares()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None]:
    with evidence.typed_skips(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    with evidence.typed_skips(item):
        yield
    evidence.evidence_of(item).conclude()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    evidence.attach_record(item, report)
    claim, add_section = collection.claim_of(item), getattr(report.longrepr, "addsection", None)
    if report.failed and claim and add_section:
        options = evidence.evidence_of(item).replay_options
        add_section("replay", item.config.stash[SETTINGS].replay_command(item.nodeid, claim.device, *options))
    return report
