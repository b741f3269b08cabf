"""The hooks that make pytest a conformance runner. The suite's conftest.py loads them."""

from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import replace

import pytest

from gpuconform.core.outcomes import ExitCode, FatalError, escaped
from gpuconform.device.discovery import (
    DeviceRef,
    device_in_worker,
    find_device_refs,
    find_devices,
    no_gpu_error,
    resolve_backend,
)
from gpuconform.device.processes import end_spares, follow_parent, interrupted_by_termination, start_spares
from gpuconform.runner import collection, evidence
from gpuconform.runner.audit import Audit
from gpuconform.runner.controller import Controller, wants_workers
from gpuconform.runner.exports import take_exports
from gpuconform.runner.roster import roster_of
from gpuconform.runner.selection import selection_of
from gpuconform.runner.settings import CEILING_NOTE, NOTE_TOPICS, SETTINGS, add_options, on_devices, read_settings
from gpuconform.runner.torch_changes import naming_changes
from gpuconform.runner.worker import WORKER, Worker
from gpuconform.workloads import vram

AUDIT = "gpuconform-audit"
LISTING_OPTIONS = ("collectonly", "showfixtures", "show_fixtures_per_test", "setuponly", "setupplan")


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    if config.option.help or config.option.markers:
        return
    if hasattr(config, "workerinput"):
        _configure_worker(config)
    else:
        try:
            _configure_controller(config)
        except FatalError as stop:
            pytest.exit(str(stop), stop.exit_code)
    config.option.keyword = collection.spellable(config.option.keyword)


def _configure_controller(config: pytest.Config) -> None:
    option, lists = config.option, any(config.getoption(name, False) for name in LISTING_OPTIONS)
    follow_parent()
    exports = [] if lists else take_exports(config)
    settings = replace(read_settings(config, controls=not lists), selection=selection_of(config))
    audit = Audit(settings, exports)
    choice = resolve_backend(option.device)
    pins = [DeviceRef(index) for index in range(option.cpu_devices)] or find_device_refs(choice, option.gpus)
    if not pins[0].is_gpu and option.markexpr.strip() == "gpu" and choice != "cpu":
        raise no_gpu_error(choice)
    if not pins[0].is_gpu and settings.soak_s and choice == "auto":
        problem = "--soak needs a GPU, and none was found; add --device=cpu to soak the CPU"
        raise FatalError(f"nothing was checked: {problem}", ExitCode.NOTHING_CHECKED)
    if not lists:
        config.pluginmanager.register(audit, AUDIT)
        config.add_cleanup((handlers := ExitStack()).close)
        handlers.enter_context(interrupted_by_termination())
    if not lists and wants_workers(config):
        config.pluginmanager.register(Controller(config, pins, audit), "gpuconform-controller")
        return
    if settings.soak_s and len(pins) > 1 and not lists:
        raise FatalError("--soak loads all devices at once, which takes a worker for each; drop -n0, -s and --pdb")
    option.tx = []
    if pins[0].uuid and not lists:
        _start_spares(config)
    config.stash[SETTINGS] = on_devices(settings, find_devices(choice, option.gpus), config.rootpath)


def _configure_worker(config: pytest.Config) -> None:
    worker = Worker(config)
    config.pluginmanager.register(worker, WORKER)
    if worker.pin.uuid and worker.leads:
        _start_spares(config)
    try:
        settings = replace(read_settings(config, controls=False), workers_apart=worker.devices)
        config.stash[SETTINGS] = on_devices(settings, [device_in_worker(worker.pin)], config.rootpath)
    except FatalError as stop:
        worker.stop(str(stop), stop.exit_code)


def _start_spares(config: pytest.Config) -> None:
    if not all(".py" in argument and "vram" not in argument for argument in config.args):
        start_spares(vram.FRESH_PROCESSES, vram.SLOW_IMPORTS)
        config.add_cleanup(end_spares)


def pytest_collection_finish(session: pytest.Session) -> None:
    if audit := session.config.pluginmanager.get_plugin(AUDIT):
        audit.enrol(roster_of(session))


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    reports = (report for group in terminalreporter.stats.values() for report in group)
    properties = [pair for report in reports for pair in getattr(report, "user_properties", ())]
    for topic in NOTE_TOPICS:
        lines = [line for name, line in properties if name == topic]
        # A ceiling may be timed several times, and shows once.
        if once := {line.partition(":")[0] if topic == CEILING_NOTE else line: line for line in lines}:
            terminalreporter.write_sep("=", topic)
            terminalreporter.write_line("\n".join(once.values()))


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
    # The other selected tests would make a green run in which no layer was judged.
    if config.stash[SETTINGS].checkpoint and items and not any(map(collection.judges_a_layer, items)):
        problem = "no selected test brings a layer of --checkpoint to a subject that takes it"
        _check_nothing(items, problem)
    for file in config.stash[SETTINGS].weights:
        if items and file not in map(collection.judged_weights, items):
            problem = f"no selected test brings --weights={file.path} to a subject that takes a layer of it"
            _check_nothing(items, problem)
    if config.stash[SETTINGS].soak_s and items and not any(map(collection.soaks, items)):
        problem = "--soak is given, but no soak test is selected; it runs on CUDA or the CPU, and `-k soak` selects it"
        _check_nothing(items, problem)
    # A soak comes last, since it leaves the card too hot for the times that have baselines.
    # A GPU's long spiking tests come first, so that no worker is left alone with them at the end.
    items.sort(key=lambda item: (collection.soaks(item), not collection.spikes_on_a_gpu(item)))
    claims = filter(None, map(collection.claim_of, items))
    if not any(claim.workload == "vram" and claim.device.is_gpu for claim in claims):
        end_spares()


def _check_nothing(items: list[pytest.Item], problem: str) -> None:
    # Without workers, the audit would still enrol these tests, and end the run as one that left them unjudged.
    items.clear()
    pytest.exit(escaped(f"nothing was checked: {problem}"), ExitCode.NOTHING_CHECKED)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None]:
    with evidence.typed_skips(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    with naming_changes(item), evidence.typed_skips(item):
        yield
        evidence.wait_for_device(item)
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
