"""Putting a reproducer together, and running it once to see that it shows the failure."""

import inspect
import os
import re
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpuconform.core.files import write_atomically
from gpuconform.core.finding import CRASH
from gpuconform.device.processes import ProcessHung, run_captured
from gpuconform.numerics.reference import WrongReference
from gpuconform.operators.definition import is_gradient
from gpuconform.probes.failed_call import FailedCall
from gpuconform.testing.reproducer import harness
from gpuconform.testing.reproducer.excerpts import FUTURE, NotWritable
from gpuconform.testing.reproducer.expressions import Speller
from gpuconform.testing.reproducer.limits import limits_of

RUN_LIMIT_S = 120
ONE_CALL = "A race, a stream, a graph or state between calls cannot be written out"


def write_reproducer(failed: FailedCall, folder: Path, name: str) -> str:
    """Write a script into the folder, and return a sentence that says where it is or why there is none."""
    path = folder / f"reproduce_{re.sub(r'[^A-Za-z0-9]+', '_', name).strip('_')[:200]}.py"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        write_atomically(path, script_of(failed).encode())
        result = run_captured([sys.executable, "-P", str(path)], os.environ, limit_s=RUN_LIMIT_S)
    except ProcessHung:
        return f"{path} was written, but did not end within {RUN_LIMIT_S} s."
    except NotWritable as reason:
        return f"No reproducer was written: {reason}."
    except Exception as error:
        # The failure that is being reported matters more than this one.
        return f"No reproducer was written: {type(error).__name__}: {error}"
    if not result.status:
        path.unlink()
        return f"No reproducer was written: one call in a fresh process does not fail. {ONE_CALL}."
    ending = result.stdout.strip().rpartition("\n")[2]
    raised = re.search(r" raised \w+", failed.finding.failure or "") if failed.traceback else None
    expected = "FAILED" if failed.finding.check == CRASH else f"FAILED:{raised[0] if raised else ' wrong'}"
    if result.status == 1 and ending.startswith(expected):
        return f"Reproducer: python {path}"
    how = ending if ending.startswith("FAILED") else result.last_line
    return f"{path} was written, but needs editing, since it ends in another way (status {result.status}): {how}"


def script_of(failed: FailedCall) -> str:
    if failed.subject.suspect == "card" and failed.subject.operator:
        raise NotWritable("this kernel is part of gpuconform, so the replay command is its reproducer")
    if not failed.is_whole:
        huge = any(placement.storage_bytes >= 2**28 for placement in failed.placements.values())
        raise NotWritable(
            "its operands take gigabytes"
            if huge
            else f"the values of one call do not show {failed.finding.check!r}. {ONE_CALL}"
        )
    spell, expected = Speller(), _expected(failed)
    call = _spelled_call(failed, spell)
    backward = bool(failed.traceback) or any(map(is_gradient, expected)) or not expected
    operands = {
        name: {"values": failed.operands[name]} | {k: v for k, v in placement._asdict().items() if k != "shape"}
        for name, placement in failed.placements.items()
    }
    tables = [
        f"{title} = {{\n" + "".join(f"    {name!r}: {spell(row)},\n" for name, row in table.items()) + "}"
        for title, table in (("OPERANDS", operands), ("EXPECTED", expected))
    ]
    options = {
        "variables": list(failed.variables),
        "upstream": dict(failed.upstream) if backward else {},
        "writable": list(failed.writable),
        "may_refuse": failed.may_refuse,
    }
    run = f"Reproducer.run(call_subject, OPERANDS, EXPECTED, {spell.arguments((), options)[1:]}"
    head, _, body = inspect.getsource(harness).partition("\n\n\n")
    imports = spell.excerpts.imports | {line for line in head.splitlines() if line.startswith(("import ", "from "))}
    about = f"{failed.subject.operator} {failed.subject.id}: {failed.finding.check}: {failed.finding.failure}".strip()
    opening = [
        *textwrap.wrap(about, 118, initial_indent="# ", subsequent_indent="# "),
        "#\n# Written by gpuconform, which it does not need. It exits with 1 while the fault is there, else with 0.",
        *imports & {FUTURE},
        "import sys",
        *(f"sys.path.append({folder!r})" for folder in sorted(spell.excerpts.folders)),
        *sorted(imports - {FUTURE, "import sys"}, key=lambda line: (line.startswith("from"), line)),
    ]
    parts = [
        "\n".join(opening),
        *spell.excerpts.statements,
        f"def call_subject(operands):\n    return {call}",
        body.strip(),
        "TENSORS = [\n" + "".join(f"    {tensor},\n" for tensor in spell.tensors) + "]",
        "\n".join(tables),
        f'if __name__ == "__main__":\n    sys.exit({run})',
    ]
    return "\n\n\n".join(parts) + "\n"


def _expected(failed: FailedCall) -> dict[str, dict[str, Any]]:
    devices = {placement.device for placement in failed.placements.values()}
    shared = {"device": max(devices - {"cpu"}, default="cpu")}
    more = {} if failed.ignored is None else {"ignored": failed.ignored}
    try:
        references = failed.references() if failed.references else {}
        return {name: shared | limits_of(one, failed.subject, failed.exact) | more for name, one in references.items()}
    except WrongReference:
        # A call that must not raise is worth a script, even where its answer has no bound.
        if failed.traceback:
            return {}
        raise


def _spelled_call(failed: FailedCall, spell: Speller) -> str:
    """Put a recorder in the subject's place, to learn its arguments, and those of a function that it returns."""
    operands = {name: failed.operands[name].clone() for name in failed.placements}
    spell.known = {id(tensor): f"operands[{name!r}]" for name, tensor in operands.items()}
    calls = [spell(failed.subject.function)]

    def record(*positional: Any, **keywords: Any) -> Callable[..., Any]:
        calls.append(spell.arguments(positional, keywords))
        return record

    failed.invoke(record, operands)
    spell.known = {}
    return "".join(calls)
