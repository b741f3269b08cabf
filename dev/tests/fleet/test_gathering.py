"""Finding and reading results files and their summaries."""

import os
import shutil

import pytest
from fleet_runs import run_of

from gpuconform.core.files import write_json
from gpuconform.fleet import gathering, summary
from gpuconform.fleet.merging import merge


def test_many_whole_files_are_read_by_several_processes(save, tmp_path, monkeypatch):
    monkeypatch.setattr(gathering, "MIN_FILES_FOR_POOL", 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    whole, cut = save(run_of("a")), save(run_of("b"))
    cut.write_text("{")
    found = gathering.gather([tmp_path])
    assert found[whole] == summary.summarize(whole)
    assert "truncated" in found[cut]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: b"",
        lambda content: b'{"tests": 3}',
        lambda content: b"\xff\xfe\x00",
        lambda content: b'{"x":' + b"[" * 100_000,
        lambda content: content.replace(b'"format_version":1', b'"format_version":2'),
        lambda content: content.replace(b"0000000000000001", b"not hexadecimal!"),
    ],
)
def test_a_file_that_does_not_read_is_named_and_missing(save, tmp_path, damage):
    path = save(*map(run_of, "abc"))
    summary.write_summary(path)
    path.write_bytes(damage(path.read_bytes()))
    for expected in ((), "abc"):
        fleet = merge([tmp_path], expected)
        assert (fleet.exit_code, fleet.nodes, fleet.missing) == (6, ("a", "b"), 1)
        assert [str(path) in finding.message for finding in fleet.findings] == [True]


def test_a_summary_stands_only_for_the_file_that_it_was_made_of(save, tmp_path):
    write_json(path := save(run := run_of("a", 2)), run)
    summary.write_summary(path)
    copy = shutil.copytree(path.parent, tmp_path / "copy", copy_function=shutil.copyfile) / path.name
    os.utime(copy, (1, 1))
    assert summary.stored_summary(path) == summary.stored_summary(copy) == summary.summarize(path)
    copy.write_bytes(copy.read_bytes().replace(b"0000000000000001", b"0000000000000003"))
    os.utime(copy, (2, 2))
    assert summary.stored_summary(copy) is None
    stored = path.with_name(summary.FILE_NAME)
    stored.write_bytes(stored.read_bytes().replace(b'"names":"e', b'"names":"A'))
    assert summary.stored_summary(path) is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_that_were_copied_through_windows_read_the_same(save, encoding):
    write_json(path := save(run := run_of("a", odd={"verdict": "failed"})), run)
    before = summary.summarize(path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert summary.summarize(path) == before


def test_links_pipes_and_overlapping_folders(save, tmp_path):
    save(run_of("a"), run_of("b"))
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "results.json")
    found = gathering.gather([tmp_path, tmp_path / "a", tmp_path / "b" / "results.json"])
    assert [run if isinstance(run, str) else run.header.host for run in found.values()] == [
        *"ab",
        f"{tmp_path}/results.json: not a regular file",
    ]
