"""The hooks that make pytest a conformance runner. The suite's conftest.py loads them."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import replace

import pytest

from gpuconform.core.outcomes import FatalError
from gpuconform.device import discovery
from gpuconform.device.processes import follow_parent, interrupted_by_termination
from gpuconform.runner import check_log, collection, hooks
from gpuconform.runner.notes import print_notes
from gpuconform.runner.outputs import take_over_outputs
from gpuconform.runner.recorder import RunRecorder
from gpuconform.runner.resuming import JUDGED_KEY, WHOLE_RUN, Resumption
from gpuconform.runner.settings import SETTINGS, Settings, add_options, on_devices, read_settings, selection_of
from gpuconform.runner.startup import importing
from gpuconform.runner.workers.controller import ControllerPlugin, wants_workers
from gpuconform.runner.workers.worker import WORKER, WorkerPlugin

RECORDER, RESUMPTION = "gpuconform-recorder", "gpuconform-resumption"
LISTING_OPTIONS = ("collectonly", "showfixtures", "show_fixtures_per_test", "setuponly", "setupplan")


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hooks)


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    if config.option.help or config.option.markers:
        return
    if hasattr(config, "workerinput"):
        _configure_worker(config)
    else:
        try:
            _configure_main_process(config)
        except FatalError as error:
            pytest.exit(str(error), error.exit_code)
    config.option.keyword = collection.for_keyword(config.option.keyword)


def _configure_main_process(config: pytest.Config) -> None:
    option, runs_tests = config.option, not any(config.getoption(name, False) for name in LISTING_OPTIONS)
    follow_parent()
    exports = take_over_outputs(config) if runs_tests else []
    settings = replace(read_settings(config, writes_results=runs_tests), selection=selection_of(config))
    backend = discovery.resolve_backend(option.device)
    stand_ins = [discovery.DeviceRef(index) for index in range(option.cpu_devices)]
    refs = stand_ins or discovery.find_device_refs(backend, option.gpus)
    if not refs[0].is_gpu and option.markexpr.strip() == "gpu" and backend != "cpu":
        raise discovery.no_gpu_error(backend)
    serial = runs_tests and not wants_workers(config)
    config.hook.pytest_gpuconform_check_options(config=config, devices=refs, backend=backend, serial=serial)
    resumption = Resumption(config, settings, refs) if settings.results_path and not settings.recording else None
    recorder = RunRecorder(settings, exports, resumption, serial)
    if resumption:
        config.pluginmanager.register(resumption, RESUMPTION)
    if runs_tests:
        config.pluginmanager.register(recorder, RECORDER)
        config.add_cleanup((handlers := ExitStack()).close)
        handlers.enter_context(interrupted_by_termination())
    if runs_tests and not serial:
        config.pluginmanager.register(ControllerPlugin(config, refs, recorder), "gpuconform-controller")
    else:
        option.tx = []
        with importing("torch"):
            devices = discovery.find_devices(backend, option.gpus)
        _prepare_tests(config, replace(settings, is_primary=serial, all_devices=tuple(refs)), devices)


def _configure_worker(config: pytest.Config) -> None:
    worker = WorkerPlugin(config)
    config.pluginmanager.register(worker, WORKER)
    try:
        settings = read_settings(config, writes_results=False)
        settings = replace(settings, is_primary=worker.is_primary, all_devices=worker.devices)
        with importing("torch"):
            device = discovery.device_in_worker(worker.device)
        _prepare_tests(config, settings, [device])
    except FatalError as error:
        worker.abort(str(error), error.exit_code)


def _prepare_tests(config: pytest.Config, settings: Settings, devices: Sequence[discovery.Device]) -> None:
    config.stash[SETTINGS] = settings = on_devices(settings, devices, config.rootpath)
    for inputs in config.hook.pytest_gpuconform_inputs(config=config):
        settings.inputs.update(inputs)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    collection.parametrize(metafunc, metafunc.config.stash[SETTINGS])


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None]:
    # A test function with no case at this level leaves a placeholder, which is not a test.
    items[:] = everything = [item for item in items if collection.claim_of(item)]
    for item in items:
        item.extra_keyword_matches.add(collection.for_keyword(item.name))
    yield
    if mode := config.stash[SETTINGS].recording:
        items[:] = collection.for_recording(everything, items, mode)
    try:
        if items:
            config.hook.pytest_gpuconform_selected(config=config, items=items)
    except FatalError as error:
        # Without workers, the recorder would still take these tests, and end the run as one that left them unjudged.
        items.clear()
        pytest.exit(str(error), error.exit_code)
    items.sort(key=collection.uses_all_devices)


# After a worker has told the recorder of all its tests, and before any other plugin looks at those that will run.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    plugins = session.config.pluginmanager
    if recorder := plugins.get_plugin(RECORDER):
        try:
            recorder.add_tests(collection.collected_tests(session))
        except FatalError as error:
            pytest.exit(str(error), error.exit_code)
    resumption, given = plugins.get_plugin(RESUMPTION), getattr(session.config, "workerinput", {})
    judged = set(resumption.judged if resumption else given.get(JUDGED_KEY, ()))
    session.stash[WHOLE_RUN] = list(session.items)
    session.items[:] = [item for item in session.items if item.nodeid not in judged]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None]:
    check_log.start_anew(item)
    with check_log.classifying_errors(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    with check_log.reporting_torch_changes(item), check_log.classifying_errors(item):
        yield
        check_log.wait_for_device(item)
    check_log.check_log_of(item).conclude()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    check_log.attach_record(item, report)
    claim, add_section = collection.claim_of(item), getattr(report.longrepr, "addsection", None)
    if report.failed and claim and add_section:
        sections = check_log.check_log_of(item).sections
        if item.config.option.reproducers:
            sections.setdefault("reproducer", "No reproducer was written: only a probe or an own case can give one.")
        for title, text in sections.items():
            add_section(title, text)
        options = collection.input_options(item), check_log.check_log_of(item).replay_options
        add_section("replay", item.config.stash[SETTINGS].replay_command(item.nodeid, claim.device, *options))
    return report


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    print_notes(terminalreporter)
