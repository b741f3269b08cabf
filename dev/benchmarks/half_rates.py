"""Hold each ceiling of a GPU against its peak, as it is and with its work done twice. Exits 1 on a wrong verdict.

python dev/benchmarks/half_rates.py
"""

import sys
from contextlib import nullcontext

from gpuconform.core.outcomes import CheckSkipped, NotApplicable
from gpuconform.device.discovery import find_devices
from gpuconform.mutants.ceilings import at_half_speed
from gpuconform.workloads.ceilings import judgement, peaks
from gpuconform.workloads.ceilings.cases import ON_A_GPU, READ


def judged(ceiling, device):
    findings, notes = [], []
    meter = judgement.CeilingMeter(device, findings.extend, notes.append)
    if ceiling is READ:
        finding = judgement.check_bandwidth(ceiling, device, meter.time)
    else:
        finding = peaks.check_against_peak(ceiling, device, meter.load, notes.append)
    print(f"{'fails ' if finding.failure else 'passes'} at {finding.amount:4.0%}  {notes[-1]}", flush=True)
    assert not any(one.failure for one in findings), findings
    return finding


def main():
    (device,), wrong = find_devices("cuda"), []
    for ceiling in ON_A_GPU:
        for halved in (False, True):
            try:
                with at_half_speed(ceiling, device) if halved else nullcontext():
                    if bool(judged(ceiling, device).failure) != halved:
                        wrong.append(ceiling.id)
            except CheckSkipped as reason:
                print(f"{reason.verdict}: {ceiling.id}: {reason}")
                wrong += [] if isinstance(reason, NotApplicable) else [ceiling.id]
    print(f"Wrong verdicts on {device.hardware}: {', '.join(wrong) or 'none'}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
