"""More mistakes and more legal idioms, judged as the cases are."""

import re

import pytest
from support import ROOT, TESTS

# The expectation is a kind of finding, and then the marker of its line if that is not the scenario's name.
SCENARIOS = [
    pytest.param(source, name, kind, marker or name, id=name)
    for source in sorted((TESTS / "scenarios").glob("*.cu"))
    for name, kind, marker in re.findall(r'SCENARIO\((\w+), "([\w-]+) ?(\w*)"\)', source.read_text())
]


@pytest.mark.parametrize("debug", ["-lineinfo", "-G"], ids=["lineinfo", "debug"])
@pytest.mark.parametrize(("source", "name", "kind", "marker"), SCENARIOS)
def test_scenario(capsan, nvcc, source, name, kind, marker, debug):
    program = nvcc.build(source, debug=debug)
    capsan.run(program, name, "ok", timeout=30).assert_clean()
    if kind != "none":
        capsan.run(program, name, "bug", timeout=30).assert_found(kind, source, f"<- {marker}")


@pytest.mark.cpu
@pytest.mark.parametrize("debug", ["-lineinfo", "-G"], ids=["lineinfo", "debug"])
@pytest.mark.parametrize(
    "source",
    [*sorted((TESTS / "scenarios").glob("*.cu")), TESTS / "runtime" / "memory.cu", TESTS / "pools" / "declared.cu"],
    ids=lambda source: source.stem,
)
def test_ptxas_takes_the_twin_of_a_whole_module(capsan, nvcc, tmp_path, source, debug):
    """The CPU device accepts more than `ptxas` does, and kernels that share helpers have crashed it."""
    twin = tmp_path / "twin.ptx"
    ptx = nvcc.build(source, "-ptx", f"-I{ROOT / 'include'}", debug=debug, arch="sm_90a")
    run = capsan.command("instrument", ptx, "-o", twin)
    assert run.status == 0, run
    assert "Compiling entry function" in nvcc.assemble(twin, "sm_90a")
