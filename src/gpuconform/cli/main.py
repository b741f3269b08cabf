"""The `gpuconform` command."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

import gpuconform
from gpuconform.cli.baseline import baseline
from gpuconform.cli.compare import compare
from gpuconform.cli.doctor import doctor
from gpuconform.cli.fleet import fleet
from gpuconform.cli.known_fault import known_fault
from gpuconform.cli.profile import profile
from gpuconform.cli.report import report
from gpuconform.cli.selftest import selftest
from gpuconform.cli.vram import vram
from gpuconform.core.outcomes import BusyOrThrottled, ExitCode, FatalError
from gpuconform.runner.suite import run_suite


@contextmanager
def _our_exit_codes() -> Iterator[None]:
    """Maps errors to our exit codes. click's would collide: it gives 2 for bad usage, and 1 for an interruption."""
    try:
        yield
    except click.UsageError as error:
        error.show()
        sys.exit(ExitCode.BAD_INPUT)
    except FatalError as error:
        click.echo(f"gpuconform: {error}", err=True)
        sys.exit(error.exit_code)
    except BusyOrThrottled as reason:
        click.echo(f"gpuconform: {reason}", err=True)
        sys.exit(ExitCode.UNFIT)
    except KeyboardInterrupt:
        click.echo("gpuconform: interrupted", err=True)
        sys.exit(ExitCode.INTERRUPTED)


class _Commands(click.Group):
    def make_context(self, *arguments: Any, **keywords: Any) -> click.Context:
        with _our_exit_codes():
            return super().make_context(*arguments, **keywords)

    def invoke(self, ctx: click.Context) -> Any:
        with _our_exit_codes():
            return super().invoke(ctx)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(gpuconform.__version__, prog_name="gpuconform")
def main() -> None:
    """Does this GPU compute the right answers, in the expected memory, at the expected speed?"""
    # Units such as µs must not end a command in an ASCII locale.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@main.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("pytest_arguments", nargs=-1, type=click.UNPROCESSED)
def run(pytest_arguments: tuple[str, ...]) -> None:
    """Run the conformance suite, from any folder.

    Takes all of pytest's arguments, such as -k EXPR, and these:

    \b
      --device=auto|cpu|cuda|vulkan
                                   auto: the GPU, or the CPU where there is none
                                   vulkan: only the tests that run there, on a
                                   GPU or else in software
      --gpus=all|LIST              which GPUs to judge (default: the first)
      --level=smoke|standard|deep  how much to run (default: standard)
      --out=DIR                    write results.json and metrics here
      --resume                     finish the stopped run that --out holds
      --baselines=DIR              read baselines from here alone
      --require-baseline           a time or memory with none is exit code 6
      --kernels=FILE_OR_MODULE     judge the subjects that it registers too
      --reproducers=DIR            write each probe's failure here as a script
      --checkpoint=PATH            judge the layers of this quantized checkpoint too
      --model=PATH                 judge the shapes of this model's config.json too
      --weights=FILE               judge VGG-19 or AlexNet with these weights too
      --soak=DURATION              end with this much full load, every value
                                   checked: 90s, 10m, 2h; at most 168h
      --seed=N                     seeds all random inputs (default: 0)

    \b
    Exit codes: 0 conforms, 1 a check failed, 2 interrupted, 3 internal error,
    4 bad input, 5 nothing checked, 6 something not judged, 7 runner unfit.
    """
    sys.exit(run_suite(pytest_arguments))


for command in (baseline, compare, doctor, fleet, known_fault, profile, report, selftest, vram):
    main.add_command(command)
