"""Generates a fleet's results, with planted outliers. No figure in them was measured. See docs/fleet/slurm.md."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

import click
import numpy as np
import pydantic

import gpuconform.built_in  # noqa: F401
from gpuconform.core.finding import Finding
from gpuconform.core.levels import Level
from gpuconform.core.outcomes import ExitCode, Verdict
from gpuconform.device.discovery import Device
from gpuconform.fleet import summary
from gpuconform.operators.conv2d import layers
from gpuconform.operators.conv2d import subjects as conv
from gpuconform.operators.quantized_gemm import projections
from gpuconform.operators.quantized_gemm import subjects as qgemm
from gpuconform.results.baselines.storage import read_baseline
from gpuconform.results.record import FILE_NAME, CheckRecord, Measurement, RunRecord

BASELINE = read_baseline(Path(__file__).parents[2] / "baselines" / "nvidia-h100-80gb-hbm3-700-w.json")
STACK = next(iter(BASELINE.provenance.values())).stack
HARDWARE = replace(BASELINE.hardware, model=f"GENERATED {BASELINE.hardware.model}")
MIN_TESTS = 5_881
# Half of what healthy cards differ by, on a fixed kernel and through cuDNN; and the noise of one time.
CARD_RANGE, CUDNN_RANGE, NOISE = 0.025, 0.055, 0.005
OUTLIERS = {"one bit": "bits", "one test 30% slower": "speed", "all tests 15% slower": "speed"}
CARDS_PER_OUTLIER = 4


@dataclass(frozen=True)
class Card:
    device: Device
    digests: np.ndarray
    times_us: np.ndarray


def value_tests() -> list[tuple[str, str, str, bool]]:
    """List the workload, subject and case of each standard value test, and whether it leaves a digest."""
    device, level = Device("cuda", BASELINE.hardware, 0), Level.STANDARD
    return [
        (workload, subject.id, case.id, subject.arithmetic.repeats_bitwise)
        for workload, subjects, cases in (("conv", conv, layers), ("qgemm", qgemm, projections))
        for case in cases.checked_cases(device, level)
        for subject in subjects.subjects(device, level)
    ]


VALUE_TESTS = value_tests()
DIGESTED = [test for test in VALUE_TESTS if test[3]]
TIMED = {key: entry for key, entry in BASELINE.entries.items() if entry.unit == "us"}


def tests_of(card: Card) -> list[CheckRecord]:
    def test(workload: str, function: str, subject: str, case: str, *findings: Finding, **more) -> CheckRecord:
        name = f"tests/test_{workload}.py::test_{function}[{card.device.id}-{subject}-{case}]"
        parameters = {"subject": subject, "case": case}
        return CheckRecord(name, Verdict.CONFORMS, card.device.id, workload, parameters, None, 0.0123, findings, **more)

    tests, digests = [], iter(card.digests.tolist())
    for workload, subject, case, repeats in VALUE_TESTS:
        first = Finding("element-wise bound", 1 / 7, digest=f"{next(digests):016x}" if repeats else None)
        bounds = (first, Finding("RMS bound", 1 / 3))
        tests.append(test(workload, "error_is_within_the_derived_bound", subject, case, *bounds))
        tests.append(test(workload, "whole_numbers_give_the_exact_answer", subject, case, Finding("exact answer")))
    times_us = dict(zip(TIMED, card.times_us.tolist(), strict=True))
    for key, entry in BASELINE.entries.items():
        (workload, quantity, case), value = key.split("/", 2), times_us.get(key, entry.value)
        figures = (value, entry.tolerance, (value,) * 7 * (key in TIMED), entry.value, entry.tolerance, "same")
        measured = Measurement(key, entry.case_hash, entry.unit, *figures, kernels=entry.kernels)
        tests.append(test(workload, f"{quantity}_is_within_the_baseline", "x", case, measurement=measured))
    for number in range(MIN_TESTS - len(tests)):
        tests.append(test("probes", "that_stands_for_a_probe", "x", str(number), Finding("probe", 1 / 3)))
    return tests


def results_of(node: str, cards: list[Card]) -> bytes:
    devices, tests = tuple(card.device for card in cards), tuple(test for card in cards for test in tests_of(card))
    settings = ("0.1.0+generated", "2030-01-01T00:00:00.000Z", 191.0, "standard", 0, devices, STACK, "")
    run = RunRecord(*settings, ExitCode.CONFORMS, tests, host=node)
    return pydantic.TypeAdapter(RunRecord).dump_json(run, indent=1)


@click.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--gpus", default=1000)
@click.option("--per-node", default=8)
@click.option("--whole", is_flag=True, help="Write whole results files, and no summaries.")
def main(folder: Path, gpus: int, per_node: int, whole: bool) -> None:
    """Every verdict is "conforms", so only a comparison of cards can find what planted.json lists.

    Without --whole, each results.json is a sparse file of the real size, which only its summary stands for.
    """
    random = np.random.default_rng(0)
    digests = random.integers(2**64, size=len(DIGESTED), dtype="<u8")
    ours = [index for index, test in enumerate(DIGESTED) if not test[1].startswith("cudnn")]
    values_us, through_cudnn = np.array([e.value for e in TIMED.values()]), np.array(["cudnn" in key for key in TIMED])
    odd = random.choice(gpus, CARDS_PER_OUTLIER * len(OUTLIERS), replace=False).tolist()
    outliers = dict(zip(odd, list(OUTLIERS) * CARDS_PER_OUTLIER, strict=True))

    def card(number: int) -> Card:
        own = np.where(through_cudnn, random.uniform(-CUDNN_RANGE, CUDNN_RANGE, len(TIMED)), 0)
        own[~through_cudnn] = random.uniform(-CARD_RANGE, CARD_RANGE)
        times_us, bits = values_us * (1 + own) * random.normal(1, NOISE, len(TIMED)), digests.copy()
        match outliers.get(number):
            case "one bit":
                bits[random.choice(ours)] ^= np.uint64(1)
            case "one test 30% slower":
                times_us[random.choice(np.flatnonzero(~through_cudnn))] *= 1.3
            case "all tests 15% slower":
                times_us *= 1.15
        return Card(Device("cuda", HARDWARE, number % per_node, f"GPU-generated-{number}"), bits, times_us)

    first = None
    for start in range(0, gpus, per_node):
        node, cards = f"generated{start // per_node:05}", [card(start + index) for index in range(per_node)]
        (folder / node).mkdir(parents=True)
        path = folder / node / FILE_NAME
        if whole or first is None:
            path.write_bytes(content := results_of(node, cards))
        if whole:
            continue
        if first is None:
            first, sha256 = summary.summarize(path), hashlib.sha256(content).hexdigest()
        with path.open("ab") as file:
            file.truncate(len(content))
        devices = [
            replace(
                template,
                device=card.device,
                digests=summary.NamedValues(template.digests.names, card.digests.tobytes()),
                times_us=summary.NamedValues(template.times_us.names, card.times_us.tobytes()),
            )
            for card, template in zip(cards, first.devices, strict=True)
        ]
        summary.store_summary(path, replace(first, header=replace(first.header, host=node), devices=devices), sha256)
    planted = sorted([f"GPU-generated-{number}", OUTLIERS[outlier]] for number, outlier in outliers.items())
    (folder / "planted.json").write_text(json.dumps(planted))
    print(f"generated {gpus:,} GPUs, each with {len(tests_of(cards[0])):,} tests, {len(DIGESTED):,} digests", end=" ")
    print(f"and {len(TIMED)} times")


if __name__ == "__main__":
    main()
