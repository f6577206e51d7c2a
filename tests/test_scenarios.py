"""More mistakes and more legal idioms, judged as the cases are."""

import re

import pytest
from support import TESTS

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
