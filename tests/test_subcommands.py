"""`inspect`, `instrument`, `model`, `doctor` and `completions`."""

import csv
import json
import re
from xml.etree import ElementTree

import pytest
from command_support import SCENARIOS, app_fixture  # noqa: F401
from support import ROOT, execute, line_of

pytestmark = pytest.mark.cpu

KERNELS = """
__global__ void reverse(float* data) {
    __shared__ float tile[64];
    tile[threadIdx.x] = data[threadIdx.x];
    __syncthreads();
    data[threadIdx.x] = tile[63 - threadIdx.x];
}
__global__ void sample(const void* map, unsigned tile) {
#if __CUDA_ARCH__ >= 900
    asm("cp.async.bulk.tensor.3d.global.shared::cta.im2col_no_offs.bulk_group [%0, {0, 0, 0}], [%1];"
        ::"l"(map), "r"(tile));
#endif
}
"""


@pytest.fixture(scope="module")
def ptx(nvcc):
    return nvcc.build_text(KERNELS, "-ptx")


def test_inspect_lists_what_bounds_each_kernel_of_a_program(capsan, app):
    run = capsan.command("inspect", app)
    assert run.status == 0 and "8 of 8 kernels" in run.stdout, run
    assert re.search(r"^ +2 +0% +100% +0% +peek<int>$", run.stdout, re.MULTILINE), run


def test_inspect_names_what_is_unchecked(capsan, nvcc, ptx, tmp_path):
    # Only a later architecture has a mode of copy that is not checked.
    (tmp_path / "wide.ptx").write_text(ptx.read_text().replace("im2col_no_offs", "im2col::w"))
    capsan.command("inspect", tmp_path / "wide.ptx", "--json", tmp_path / "inventory.json")
    kernels = json.loads((tmp_path / "inventory.json").read_text())["coverage"]["kernels"]
    unchecked = {kernel["kernel"]: list(kernel.get("unchecked_instructions", {})) for kernel in kernels}
    assert unchecked["reverse"] == [] and unchecked["sample"] == ["cp.async.bulk.tensor"]

    run = capsan.command("inspect", nvcc.build_text(KERNELS, "-cubin", debug="", arch="sm_80"))
    assert "on sm_80" in run.stdout and "0 of 2 kernels" in run.stdout and "NVCC_APPEND_FLAGS" in run.stdout, run


def test_instrument_gives_each_reason_and_ptx_that_assembles(capsan, nvcc, ptx, tmp_path):
    checked = tmp_path / "checked.ptx"
    assert capsan.command("instrument", ptx, "-o", checked).status == 0
    nvcc.assemble(checked, "sm_90")
    assert re.search(r"^//   line \d+ \(program.cu:4\)  ld.global.f32  kept: ", checked.read_text(), re.MULTILINE)

    sized = capsan.command("instrument", ptx, "--kernel", "reverse", "--block", "64").stdout
    assert re.search(r"st.shared.f32  removed: \w", sized) and "sample" not in sized


def test_instrument_reads_a_program_too(capsan, app):
    run = capsan.command("instrument", app, "--kernel", "fill")
    assert f"(scenarios.cu:{line_of(SCENARIOS)})  st.global" in run.stdout, run


@pytest.mark.parametrize("subcommand", ["inspect", "instrument"])
def test_bad_input_gets_its_cause(capsan, nvcc, ptx, tmp_path, subcommand):
    text = ptx.read_bytes()
    inputs = {
        "cut.fatbin": (nvcc.build_text(KERNELS, "-fatbin").read_bytes()[:200], "truncated"),
        "cut.ptx": (text[: text.index(b"ret;")], "malformed PTX"),
        "body.ptx": (text.replace(b"[%rd", b"[[%rd", 1), "malformed PTX"),
        "empty.ptx": (b"", "empty"),
        "host": (capsan.path.read_bytes(), "no CUDA code"),
    }
    for name, (content, cause) in inputs.items():
        (tmp_path / name).write_bytes(content)
        run = capsan.command(subcommand, name, cwd=tmp_path)
        assert run.status == 125 and name in run.stderr and cause in run.stderr.split(name, 1)[1], run


def test_model_sets_a_real_burst_beside_the_prediction(capsan, nvcc, tmp_path):
    program = nvcc.build(ROOT / "examples" / "burst.cu")

    def measure(name, *arguments, **env):
        assert capsan.command("--json", f"{name}.json", program, *arguments, cwd=tmp_path, env=env).status == 0
        run = capsan.command("model", f"{name}.json", "--csv", "model.csv", "--svg", "model.svg", cwd=tmp_path)
        assert "0.78125" in run.stdout and "peak quarantine" in run.stdout, run
        ElementTree.parse(tmp_path / "model.svg")
        rows = csv.DictReader((tmp_path / "model.csv").read_text().splitlines())
        return {row["quantity"]: float(row["value"]) for row in rows if row["source"] == "measured"}

    steady, burst = measure("steady", "steady"), measure("burst", "burst")
    assert steady["allocations"] == burst["allocations"]
    assert burst["peak quarantine"] > 10 * steady["peak quarantine"]
    assert burst["peak quarantine"] > 2 * burst["mean quarantine"]
    assert burst["metadata"] > 0 and burst["mean allocation"] > 0

    # With few addresses, frees outrun the sweep. Allocations then wait for it, and the quarantine does not grow.
    flood = measure("flood", "flood", CAPSAN_TEST_RANGES="1024")
    assert flood["sweeps"] > 10 and flood["longest allocation"] >= 1000 * flood["longest sweep pause"] > 0
    assert flood["peak quarantine"] == steady["peak quarantine"]


def test_doctor_gives_a_remedy_for_each_fault(capsan, tmp_path):
    healthy = capsan.command("doctor")
    assert healthy.status == 0 and re.search(r"^ok +nvcc +CUDA 1\d", healthy.stdout, re.MULTILINE), healthy

    assert re.search(r"^ok +CPU device +a planted overflow is caught", healthy.stdout, re.MULTILINE), healthy
    blind = capsan.command("doctor", env={"CAPSAN_TEST_FAULT": "launch:always"})
    assert blind.status == 125 and "a planted overflow was missed: could not be" in blind.stdout, blind

    (tmp_path / "libcapsan_cpu_device.so").write_text("not a library")
    env = {"CAPSAN_LIB_DIR": str(tmp_path), "CAPSAN_CACHE_DIR": "/proc/no-cache", "PATH": ""}
    run = capsan.command("doctor", env=env)
    assert run.status == 125 and re.search(r"^FAIL +CPU device", run.stdout, re.MULTILINE), run
    assert "Set CAPSAN_CACHE_DIR" in run.stdout and "Install g++" in run.stdout


def test_completions(capsan):
    script = capsan.command("completions", "bash").stdout
    ask = 'COMP_WORDS=(capsan --leak); COMP_CWORD=1; _capsan capsan --leak capsan; echo "${COMPREPLY[@]}"'
    assert execute(["bash", "-c", f"{script}\n{ask}"]).stdout == "--leak-check\n"
    for shell in ["zsh", "fish"]:
        assert "leak-check" in capsan.command("completions", shell).stdout


def test_the_option_reference_names_every_option(capsan):
    reference = (ROOT / "docs" / "options.md").read_text()
    for subcommand in [[], ["inspect"], ["instrument"], ["report"], ["model"], ["toolkit"], ["doctor"]]:
        options = set(re.findall(r"^ +(?:-\w, )?(--[a-z-]+)", capsan.command(*subcommand, "-h").stdout, re.MULTILINE))
        assert {option for option in options - {"--help"} if f"`{option}" not in reference} == set()
