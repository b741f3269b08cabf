"""The files, the output and the errors of `gpuconform fleet`."""

import json

from fleet_runs import command, run_of


def test_the_command_writes_its_files_and_hostile_names_stay_text(save, tmp_path):
    save(*map(run_of, "abc"), run_of("d", odd={"our_digest": 3}))
    for number, name in enumerate(("a\nb", "x; reboot", "\x1b[2J[bold]", "-all")):
        save(run_of(name, odd={"verdict": "failed"}), folder=f"hostile\udcff{number}")
    (tmp_path / "nodes").write_text("a,b  # rack 1\nc d\ne[08-09]\n")
    done = command("merge", tmp_path, f"--expect={tmp_path / 'nodes'}", f"--out={tmp_path / 'out'}")
    assert done.exit_code == json.loads((tmp_path / "out" / "fleet.json").read_text())["exit_code"] == 1
    assert (tmp_path / "out" / "drain.txt").read_text() == "d\ne08\ne09\n"
    assert "\x1b" not in done.output
    for expected in ("\\x1b[2J[bold]", "left off the list", "bits of cuda0", "on which 7 of 8 agree", "Missing: 2"):
        assert expected in done.output


def test_nothing_found_and_bad_input(tmp_path, monkeypatch):
    assert command("merge", tmp_path, "--expect=a", f"--out={tmp_path}").exit_code == 5
    assert (tmp_path / "drain.txt").read_text() == ""
    assert command("merge", tmp_path / "absent", f"--out={tmp_path}").exit_code == 4
    assert not (tmp_path / "fleet.json").exists()
    monkeypatch.setenv("PATH", str(tmp_path))
    for arguments, expected in (
        (["--nodes=a"], "needs Slurm"),
        ([], "--nodes or --partition"),
        (["--nodes=a", "--time-limit=30"], "with a unit"),
        (["--nodes=a", "--sbatch=script.sh"], "one long option"),
        (["--nodes=a", "--sbatch=--job=x"], "decides that itself"),
        (["--nodes=a", "--", "--out", "x"], "chosen for it"),
    ):
        done = command("run", f"--out={tmp_path}", *arguments)
        assert (done.exit_code, expected in done.output) == (4, True)
