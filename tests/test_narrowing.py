"""Bounds for the members of structs, and policies that grant objects to kernels."""

import re
import sys

import pytest
from command_support import package
from support import ROOT, TESTS, line_of

MEMBERS = TESTS / "runtime" / "members.cu"
DECLARED = TESTS / "pools" / "declared.cu"
COMPARTMENTS = TESTS / "python" / "compartments.py"


def test_an_array_member_has_its_own_bounds_only_when_asked(capsan, nvcc):
    program, options = nvcc.build(MEMBERS, debug="-G"), ["--bounds", "fields"]
    capsan.run(program, 4).assert_clean()
    run = capsan.run(program, 3, options=options)
    run.assert_clean()
    assert "member-bounds" in run.caveats, run
    run = capsan.run(program, 4, options=options)
    lines = enumerate(MEMBERS.read_text().splitlines(), 1)
    expected = {number: found[1] for number, line in lines if (found := re.search(r"// (\w+::\w+)$", line))}
    assert {it["frames"][0]["line"]: it["object"].get("name") for it in run.findings} == expected, run
    assert set(run.kinds) == {"out-of-bounds"}


@pytest.mark.parametrize("how", ["file", "grant"])
def test_only_the_named_kernels_may_write(capsan, tmp_path, how):
    package("cupy")
    policy, place = tmp_path / "my policy.toml", f"compartments.py:{line_of(COMPARTMENTS, '<- weights')}"
    text = f'\ufeffversion = 1\n[[object]]\nallocated = "{place}"\nwrite = ["adam*"]\n'
    text += '[[object]]\nname = "typo"\nread = []\n'
    policy.write_bytes(text.replace("\n", "\r\n").encode())
    options, env = ["--policy", policy] * (how == "file"), {"PYTHONPATH": str(ROOT / "python")}
    run = capsan.run(sys.executable, "-B", COMPARTMENTS, how, options=options, env=env)
    kernel, call = sorted(run.findings, key=lambda finding: "call" in finding)
    assert (run.kinds, run.stdout) == (["permission"] * 2, "32.0\n"), run
    assert (kernel["launch"]["kernel"], call["call"][:6], call["argument"]["name"]) == ("scale", "cublas", "C"), run
    assert "loaded-pointer" not in run.caveats, run
    assert ("policy.toml:5 applied to no object" in " ".join(run.stderr.split())) == (how == "file"), run


@pytest.fixture
def under_a_policy(capsan, nvcc, tmp_path):
    """Runs a scenario of declared.cu in which only `store` and `step_through` may write the weights."""
    policy = tmp_path / "policy.toml"
    policy.write_text("version = 1\n[[object]]\nname = 'weights'\nwrite = ['store', 'step_through']")
    program = nvcc.build(DECLARED, f"-I{ROOT / 'include'}")
    return lambda *arguments, heap="tagged": capsan.run(
        program, *arguments, options=["--policy", policy, "--heap", heap]
    )


@pytest.mark.parametrize("heap", ["tagged", "table"])
def test_a_policy_restricts_the_pointers_that_a_kernel_loads(under_a_policy, heap):
    run = under_a_policy("weights_behind_a_table", "ok", heap=heap)
    run.assert_clean()
    assert "loaded-pointer" not in run.caveats and "policy-margin" in run.caveats, run
    run = under_a_policy("weights_behind_a_table", "bug", heap=heap)
    finding = run.assert_found("permission", DECLARED, "<- through")
    assert (len(run.findings), finding["count"], finding["object"]["name"]) == (1, 3, "weights"), run
    assert run.report["runs"][0]["ending"] == {"exited": 0}, run


@pytest.mark.parametrize("scenario", ["kernel_that_may_wait", "table_in_a_graph"])
def test_a_launch_whose_loaded_pointers_stay_free_is_named(under_a_policy, scenario):
    assert "loaded-pointer" in under_a_policy(scenario, "ok").caveats


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2", "it has version 2"),
        ("[[object]]\nname = 'a'\nread = []", "missing field `version`"),
        ("version = 1\n\n[[object]]\nname = 'a'", "line 3: an object needs a list"),
        ("version = 1\n[[object]]\nwrite = []", "line 2: an object needs a `name`"),
        ("version = 1\n[[object]]\nallocated = 'a.py:x'\nwrite = []", "line 2: `x` is not a line number"),
        ("version = 1\n[[object]]\nname = 'a'\nwrites = []", "line 4: unknown field `writes`"),
    ],
)
def test_a_mistake_in_a_policy_is_named(capsan, tmp_path, text, message):
    (tmp_path / "policy.toml").write_text(text)
    run = capsan.command("--policy", tmp_path / "policy.toml", "true")
    assert run.status == 125 and message in run.stderr, run
