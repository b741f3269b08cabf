"""Running `gpuconform` in the tests' own process, and looking at other processes."""

from pathlib import Path

from click.testing import CliRunner

from gpuconform.cli.main import main


def run_command(*arguments):
    """Runs a command here, where a test's patches reach it. An exception that escapes fails the test."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
