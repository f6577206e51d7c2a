"""What the tests of the command share: one program that does whatever its arguments say."""

import os
import shutil

import pytest
from support import ROOT, TESTS

SCENARIOS = TESTS / "command" / "scenarios.cu"
SAMPLE_REPORT = ROOT / "crates" / "report" / "tests" / "data" / "schema-1.json"


@pytest.fixture(scope="session", name="app")
def app_fixture(nvcc):
    return nvcc.build(SCENARIOS)


def need(program):
    """The path of a program that only some tests use."""
    return shutil.which(program) or missing(program)


def missing(what):
    """Skips the test. CI provides everything, so there it fails instead."""
    (pytest.fail if os.environ.get("CAPSAN_TEST_EVERYTHING") else pytest.skip)(f"needs {what}")
