"""`--resume`: whether a stopped run may be continued, and what its first parts mean for the tests that are left."""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import pytest

import gpuconform
from gpuconform.core.outcomes import ExitCode, FatalError, Verdict, escaped
from gpuconform.device.discovery import Device, DeviceRef
from gpuconform.health.judgement import SENSORS_TOPIC
from gpuconform.health.memory_errors import OLD_ECC_ERRORS
from gpuconform.results.formatting import first_few
from gpuconform.results.record import CheckRecord, Conditions, HealthFinding, RunRecord, by_severity, read_run, short_id
from gpuconform.runner.collection import CollectedTests
from gpuconform.runner.fingerprints import files_named_by, fingerprint, suite_fingerprint
from gpuconform.runner.settings import Settings

JUDGED_KEY = "gpuconform-judged"
"""Under this key a worker gets the ids of the tests that earlier parts judged."""

WHOLE_RUN = pytest.StashKey[list[pytest.Item]]()
"""A session's tests, together with those that earlier parts judged."""

LONG_S, HANG_RATIO = 60.0, 3
"""A test may have hung if it was stopped after this long, and after this many times what it then takes."""


class Resumption:
    """Keeps the conditions of a run that has `--out`, and holds them to those of the `earlier` run that it resumes.

    The constructor and `admit` raise FatalError at a difference, before any test has run or any result is replaced.
    """

    def __init__(self, config: pytest.Config, settings: Settings, refs: Sequence[DeviceRef]) -> None:
        assert settings.results_path
        self._path, self._reproducers = settings.results_path, config.option.reproducers
        options = {
            "the suite's code": suite_fingerprint(),
            "--device": config.option.device,
            "the choice of devices": ", ".join(
                f"{ref.index or 0} ({ref.uuid or f'on {socket.gethostname()}'})" for ref in refs
            ),
            "--kernels": ", ".join(sorted(set(settings.kernels))),
            "--baselines": str(settings.baselines or ""),
            "--require-baseline": "given" if settings.require_baseline else "",
            "-p": ", ".join(sorted({name for name in config.option.plugins if not name.startswith("no:")})),
        }
        self.conditions = Conditions(options)
        self.earlier = read_run(self._path) if config.option.resume and self._path.exists() else None
        if self.earlier:
            self.conditions = self._conditions_of(self.earlier, settings)
        self.judged = [t.id for t in self.earlier.tests if t.verdict is not Verdict.NOT_RUN] if self.earlier else []

    def _conditions_of(self, earlier: RunRecord, settings: Settings) -> Conditions:
        if earlier.exit_code is not ExitCode.INTERRUPTED:
            self._refuse(f"that run has ended, with exit code {earlier.exit_code}")
        now = (gpuconform.__version__, str(settings.level), settings.seed, settings.selection)
        then = (earlier.suite_version, earlier.level, earlier.seed, earlier.selection or ())
        names = ("the suite's version", "the level", "the seed", "the selection")
        self._require_same(dict(zip(names, then, strict=True)), dict(zip(names, now, strict=True)))
        if not earlier.conditions:
            self._refuse("that run had no workers and its process died, so one of its tests may have crashed or hung")
        self._require_same(earlier.conditions.options, self.conditions.options)
        if changed := [name for name, was in earlier.conditions.files.items() if fingerprint(Path(name)) != was]:
            self._refuse(f"these files have changed since: {first_few(changed, 3)}")
        return earlier.conditions

    def admit(self, collected: CollectedTests) -> None:
        """Take in what only a process that has loaded torch and the tests can tell."""
        options = sorted({option for options in collected.input_options.values() for option in options})
        inputs = {device.id: " ".join(options) for device in collected.devices}
        if self.earlier:
            self._require_same_tests(self.earlier, collected, " ".join(options))
        named = (path for option in options for path in files_named_by(option))
        # A run writes its own reproducers.
        paths = [path for path in collected.kernel_files if Path(path).parent != self._reproducers]
        files = dict(self.conditions.files)
        files |= {path: fingerprint(Path(path)) for path in (*paths, *map(str, named)) if path not in files}
        self.conditions = replace(self.conditions, inputs=self.conditions.inputs | inputs, files=files)

    def _require_same_tests(self, earlier: RunRecord, collected: CollectedTests, inputs: str) -> None:
        """A run may have been stopped before the workers of some devices had collected their tests."""
        devices = {device.id: device for device in collected.devices}
        self._require_same({name: v for name, v in earlier.stack.items() if name in collected.stack}, collected.stack)
        self._require_same({one.id: one for one in earlier.devices if one.id in devices}, devices)
        if not (tests := {test.id for test in earlier.tests if test.device in devices}):
            return
        if lost := set(collected.left_out).difference(earlier.left_out):
            self._refuse(f"this run leaves out {min(lost)}")
        name, then = "the workloads' input", self.conditions.inputs.get(collected.devices[0].id, "")
        self._require_same({name: then}, {name: inputs})
        if odd := tests.symmetric_difference(test.id for test in collected.tests):
            which = "that" if min(odd) in tests else "this"
            self._refuse(f"{len(odd)} tests differ, such as {short_id(min(odd))}, which only {which} run has")

    def _require_same(self, then: Mapping[str, object], now: Mapping[str, object]) -> None:
        for name, value in then.items():
            if now.get(name) != value:
                self._refuse(f"{name} was {_shown(value)}, and is now {_shown(now.get(name))}")

    def _refuse(self, cause: str) -> NoReturn:
        advice = "It is unchanged; without --resume, a new run would replace it"
        raise FatalError(escaped(f"{self._path} cannot be resumed: {cause}. {advice}."))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: object) -> None:
        vars(node)["workerinput"][JUDGED_KEY] = self.judged


def _shown(value: object) -> str:
    if isinstance(value, Device):
        return f"{value.hardware} ({value.uuid})" if value.uuid else str(value.hardware)
    return (" ".join(value) if isinstance(value, tuple) else str(value)) or "not given"


def as_stopped(test: CheckRecord, running_s: float) -> CheckRecord:
    """Return the record of a test that is still running, as it stands if the run ends now."""
    return replace(test, reason="stopped while it ran", duration_s=max(test.duration_s, round(running_s, 1)))


def after_stop(stopped: CheckRecord, test: CheckRecord, took_s: float) -> CheckRecord:
    """Do not let a second try pass for a test whose first may have hung, short of the limit that would have said so."""
    if test.verdict in (Verdict.FAILED, Verdict.UNFIT) or stopped.duration_s < max(LONG_S, HANG_RATIO * took_s):
        return test
    reason = f"it may have hung: it was stopped after {stopped.duration_s:.0f} s, and took {took_s:.0f} s when resumed"
    return replace(test, verdict=Verdict.INCONCLUSIVE, reason=reason)


def health_of_all_parts(earlier: RunRecord, found: Sequence[HealthFinding]) -> tuple[HealthFinding, ...]:
    """Join the findings. A killed part never read its ECC counters again, so this one takes its errors for old ones."""
    whole_cards = {device.id for device in earlier.devices if not device.hardware.mig_profile}
    unread = {f.device for f in earlier.health if f.severity == "unknown" and f.topic in ("ECC", SENSORS_TOPIC)}

    def since_the_start(finding: HealthFinding) -> HealthFinding:
        stands = finding.message.startswith(OLD_ECC_ERRORS) and finding not in earlier.health
        if stands and finding.device in whole_cards - unread:
            return replace(finding, severity="critical", message="uncorrectable errors rose before the run was resumed")
        return finding

    return by_severity(dict.fromkeys([*earlier.health, *map(since_the_start, found)]))
