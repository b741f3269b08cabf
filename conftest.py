"""Loads the runner and the fixtures of the conformance suite."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

# A package on PyPI owns the import name `fixtures`, so ours is loaded under another.
_folder = Path(__file__).with_name("fixtures")
_package = ModuleSpec("gpuconform_fixtures", loader=None, is_package=True)
_package.submodule_search_locations = [str(_folder)]
sys.modules[_package.name] = module_from_spec(_package)

pytest_plugins = [
    "gpuconform.runner.plugin",
    *(f"{_package.name}.{path.stem}" for path in sorted(_folder.glob("*.py"))),
]
