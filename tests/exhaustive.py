"""CI has no time for the longest tests, nor for every case of some. With ALL_TESTS=1, they run too."""

import os

import pytest

ALL_TESTS = bool(os.environ.get("ALL_TESTS"))
exhaustive = pytest.mark.skipif(not ALL_TESTS, reason="set ALL_TESTS=1")


def exhaustive_case(*values, **keywords):
    return pytest.param(*values, marks=[pytest.mark.slow, exhaustive], **keywords)


def exhaustive_if(condition):
    """For cases that a fixture shares with quicker tests."""
    if condition and not ALL_TESTS:
        pytest.skip(exhaustive.kwargs["reason"])
