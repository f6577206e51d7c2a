"""Each case is clean when it is correct, and caught on its line when it is not."""

import re
import sys
from importlib.util import find_spec

import pytest
from support import TESTS, header

CASES = sorted((TESTS / "cases").glob("*.cu"))
PYTHON_CASES = sorted((TESTS / "cases" / "python").glob("*.py"))


def judge(source, run):
    run("ok").assert_clean()
    expected = header(source, "expect")
    if expected == "none":
        run("bug").assert_clean()
    else:
        run("bug").assert_found(expected, source)


@pytest.mark.parametrize("debug", ["-lineinfo", "-G"], ids=["lineinfo", "debug"])
@pytest.mark.parametrize("source", CASES, ids=lambda source: source.stem)
def test_case(capsan, nvcc, source, debug):
    program = nvcc.build(source, debug=debug)
    judge(source, lambda mode: capsan.run(program, mode, options=["--leak-check", "full"], timeout=60))


@pytest.mark.parametrize("source", PYTHON_CASES, ids=lambda source: source.stem)
def test_python_case(capsan, source):
    if "cupy" in source.stem and capsan.device != "gpu":
        pytest.skip("needs a GPU: run scripts/gpu-check")
    for package in re.findall(r"^(?:import|from) (\w+)", source.read_text(), re.MULTILINE):
        if not find_spec(package):
            pytest.skip(f"{package} is not installed")
    judge(source, lambda mode: capsan.run(sys.executable, source, mode, timeout=240))
