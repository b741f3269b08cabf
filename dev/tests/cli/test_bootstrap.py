"""bootstrap.py and the requirements: what gets installed, and that the caller's torch stays the one under test."""

import json
import os
import runpy
import shutil
import subprocess
import tomllib
import venv
import zipfile
from types import SimpleNamespace

import pytest
import system_programs
from packaging.requirements import Requirement

PIPED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
PROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]

[project]
name = "gpuconform"
dependencies = ["torch>=2.11", "pytest"]
optional-dependencies = {cuda13 = []}
"""
BACKEND = """
import importlib.util, json, shutil
assert importlib.util.find_spec("of_the_caller") is None, "the build is not isolated"
def build_editable(folder, config_settings=None, metadata_directory=None):
    shutil.copy("../wheels/gpuconform-1-py3-none-any.whl", folder)
    return "gpuconform-1-py3-none-any.whl"
build_wheel = build_editable
"""
SUITE = "import json, os, sys, torch; print(json.dumps([torch.__file__, sys.argv[1:], os.getpid()])); sys.exit(6)"
IMPORT_HOOK = """
import importlib.machinery, sys
class Finder:
    def find_spec(name, path, target=None):
        return importlib.machinery.PathFinder.find_spec(name, [{source!r}]) if name == "torch" else None
sys.meta_path.append(Finder)
"""


@pytest.fixture
def bootstrap(root):
    return SimpleNamespace(**runpy.run_path(str(root / "bootstrap.py")))


@pytest.mark.parametrize(
    ("driver", "torch", "expected"),
    [
        (None, None, ["torch==2.13.0"]),
        (13, None, ["torch==2.13.0", "cupy-cuda13x>=14.0"]),
        (13, ("2.11.0+cu128", 12, True), ["cupy-cuda12x>=14.0"]),
        (12, ("2.11.0a0+eb65b36.nv26.2", 12, True), ["cupy-cuda12x>=14.0"]),
        (13, ("2.12.0", 12, False), ["cupy-cuda12x>=14.0", "cuda-bindings==12.*"]),
        (None, ("2.14.1+cu130", 13, True), []),
    ],
)
def test_cupy_fits_torch_and_pip_hears_nothing_of_what_the_caller_has(bootstrap, driver, torch, expected):
    packages = bootstrap.requirements(driver, torch and bootstrap.CallersTorch(*torch))
    assert [package for package in packages if package.startswith(("torch", "cupy", "cuda-bindings"))] == expected


@pytest.mark.parametrize(
    ("driver", "torch", "problem"),
    [(12, None, "CUDA 12 build"), (13, ("2.9.1", 13, True), "2.11 or later"), (14, ("3.0", 14, True), "12 and 13")],
)
def test_a_stack_that_cannot_work_is_refused_before_installing(bootstrap, driver, torch, problem):
    with pytest.raises(bootstrap.SetupError, match=problem):
        bootstrap.requirements(driver, torch and bootstrap.CallersTorch(*torch))


def test_the_requirements_admit_any_build_of_torch_and_only_a_cuda_core_that_takes_its_bindings(root):
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    for extra in ("cuda12", "cuda13"):
        listed = map(Requirement, project["dependencies"] + project["optional-dependencies"][extra])
        allowed = {one.name: one.specifier for one in listed}
        assert all(build in allowed["torch"] for build in ("2.11.0a0+eb65b36", "2.11.0.dev20260101", "2.14.1+cu130"))
        assert list(allowed["cuda-core"].filter(["1.2.2", "1.3.1"])) == ["1.2.2"]
        assert "cuda-bindings" not in allowed


def test_an_environment_with_a_torch_of_its_own_is_neither_used_for_the_callers_nor_deleted(bootstrap, tmp_path):
    (own := bootstrap.site_packages(tmp_path) / "torch").mkdir(parents=True)
    with pytest.raises(bootstrap.SetupError, match="a torch of its own, and not for the caller's"):
        bootstrap.create_venv(tmp_path, "the caller's")
    assert own.exists()


def distribution(name, version, needs=None):
    """The files that make up a package's metadata."""
    requirement = f"Requires-Dist: {needs}\n" if needs else ""
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requirement}",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    return {f"{name}-{version}.dist-info/{file}": text for file, text in files.items()}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write_wheel(folder, name, files, needs=None):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        for file, text in (distribution(name, "1", needs) | files).items():
            wheel.writestr(file, text)


def test_the_suite_runs_on_the_callers_torch_whatever_its_metadata_says(bootstrap, root, tmp_path):
    """With the real pip and no index. This torch is an editable build, and lacks a library that it pins."""
    clone, caller, source, wheels = (tmp_path / name for name in ("my clone", "caller", "source", "wheels"))
    write(clone, {"pyproject.toml": PROJECT, "backend.py": BACKEND})
    shutil.copy(root / "bootstrap.py", clone)
    write_wheel(wheels, "gpuconform", {"gpuconform/__main__.py": SUITE}, needs="torch>=2.11")
    write_wheel(wheels, "pytest", {"pytest-1.dist-info/entry_points.txt": "[console_scripts]\npytest = sys:exit"})
    write(source, {"torch.py": "__version__ = '2.14.1+cu130'\nclass version: cuda = '13.0'"})
    venv.create(caller, symlinks=True)
    installed = {"of_the_caller.py": "", "hook.pth": "import hook", "hook.py": IMPORT_HOOK.format(source=str(source))}
    installed |= distribution("torch", "2.14.1", "cudnn==9") | distribution("cuda_bindings", "13.0.3")
    write(bootstrap.site_packages(caller), installed | distribution("pytest", "1"))
    before = sorted(caller.rglob("*"))

    def run():
        environment = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels), "PYTHONDONTWRITEBYTECODE": "1"}
        command = [caller / "bin" / "python", clone / "bootstrap.py", "-k", "a b"]
        with subprocess.Popen(command, env=environment | {"PIP_CONFIG_FILE": os.devnull}, **PIPED) as process:
            output = process.stdout.read()
        assert process.returncode == 6, output
        assert json.loads(output.splitlines()[-1]) == [str(source / "torch.py"), ["run", "-k", "a b"], process.pid]
        return output

    assert "Installing" in run()
    assert "Installing" not in run()
    assert (clone / ".venv" / "bin" / "pytest").exists()
    assert sorted(caller.rglob("*")) == before
    with pytest.raises(bootstrap.SetupError, match=f"set up for the torch of {caller}"):
        bootstrap.create_venv(clone / ".venv", bootstrap.OWN_TORCH)


@pytest.mark.parametrize(("required", "ending"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
@pytest.mark.parametrize("name", ["g++", "Chromium", "Allure", "Slurm", "Vulkan"])
def test_a_missing_program_is_skipped_by_name_unless_it_is_required(name, required, ending, monkeypatch):
    monkeypatch.setenv(system_programs.REQUIRED, required)
    monkeypatch.setattr(shutil, "which", lambda *arguments, **keywords: None)
    monkeypatch.setattr(system_programs.vulkan, "_enumerate", list)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as end:
        system_programs.require(name)
    assert (end.type, str(end.value).split()[0]) == (ending, name)
