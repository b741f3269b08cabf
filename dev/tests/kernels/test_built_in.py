"""The table that gives each built-in subject its place in the suite."""

from fnmatch import fnmatchcase

import pytest

from gpuconform.built_in import COVERAGE
from gpuconform.operators.subjects import registered


@pytest.mark.parametrize("operator", COVERAGE)
def test_each_built_in_subject_has_one_row_and_comes_in_its_order(operator):
    patterns = list(COVERAGE[operator])
    subjects = [one for one in registered(operator, "cuda") if one.built_in and not one.compiles_each_shape]
    rows = [[pattern for pattern in patterns if fnmatchcase(subject.id, pattern)] for subject in subjects]
    assert list(dict.fromkeys(map(tuple, rows))) == [(pattern,) for pattern in patterns]
