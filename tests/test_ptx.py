"""Printing parsed PTX and assembling it gives the same machine code as the original text."""

import os
import re
from pathlib import Path

import pytest
from support import ROOT, TESTS, execute, output_of

pytestmark = pytest.mark.cpu
WORKLOADS = ROOT / "bench" / "workloads"


def example(name, *arguments):
    """The output of one of the crates' example programs."""
    program = ROOT / "target" / "debug" / "examples" / name
    if not program.exists():
        pytest.skip("needs `cargo build --workspace --examples`")
    done = execute([program, *arguments])
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_round_trip(nvcc, folder, text):
    arch = re.search(r"^\.target (\w+)", text, re.MULTILINE)[1]
    original, printed = folder / "original.ptx", folder / "printed.ptx"
    original.write_text(text)
    printed.write_text(example("reprint", original))
    contents = []
    for ptx in (original, printed):
        nvcc.assemble(ptx, arch)
        cubin = ptx.with_suffix(".cubin")
        # Only the copy of the text, and the table of its lines, may differ.
        names = re.findall(r"\.(?:text|nv\.constant|nv\.global|debug_line)\S*", output_of(["readelf", "-SW", cubin]))
        dump = execute(["readelf", *(f"--hex-dump={name}" for name in names), cubin]).stdout
        assert "section '.text." in dump
        contents.append(dump)
    assert contents[0] == contents[1]


def test_inline_assembly_oddities(nvcc, tmp_path):
    assert_round_trip(nvcc, tmp_path, (ROOT / "crates" / "ptx" / "tests" / "ptx" / "oddities.ptx").read_text())


@pytest.mark.parametrize(
    ("source", "debug"),
    [
        (TESTS / "cases" / "legal-thrust.cu", "-lineinfo"),
        (TESTS / "scenarios" / "mistakes.cu", "-G"),
        (TESTS / "builds" / "mixed.cu", "-G"),
        (WORKLOADS / "layers.cu", "-lineinfo"),
        (WORKLOADS / "hopper.cu", "-lineinfo"),
    ],
    ids=lambda value: value.stem if isinstance(value, Path) else value,
)
def test_nvcc_output(nvcc, tmp_path, source, debug):
    assert_round_trip(nvcc, tmp_path, example("extract", nvcc.build(source, debug=debug), 90))


@pytest.mark.skipif("CAPSAN_LAUNCHES" not in os.environ, reason="CAPSAN_LAUNCHES names no folder of recorded launches")
def test_recorded_kernels(nvcc, tmp_path):
    files = sorted(Path(os.environ["CAPSAN_LAUNCHES"]).rglob("*.ptx"))
    assert files
    for ptx in files:
        assert_round_trip(nvcc, tmp_path, ptx.read_text())
