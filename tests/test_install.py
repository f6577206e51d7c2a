"""The wheel and `cargo install`, each used outside the checkout. `packaging/build-for-tests` makes them."""

import os
import re
import shutil
import sys

import pytest
from command_support import missing, need
from support import ROOT, execute, output_of

pytestmark = pytest.mark.cpu

PACKAGES = ROOT / "target" / "packages"
RANDOM = """#include <curand_kernel.h>
__global__ void draw(float* out) {
    curandStatePhilox4_32_10_t state;
    curand_init(7, threadIdx.x, 0, &state);
    out[threadIdx.x] = curand_uniform(&state);
}
int main() {
    float* out;
    cudaMalloc(&out, COUNT * sizeof(float));
    draw<<<1, 32>>>(out);
    return cudaFree(out);
}
"""


def package(pattern):
    return next(PACKAGES.glob(pattern), None) or missing("packaging/build-for-tests")


def assert_runs_the_demo(command, folder, **env):
    shutil.copy(ROOT / "examples" / "blur.cu", folder)
    done = execute([command, "blur.cu"], cwd=folder, env={"XDG_CACHE_HOME": str(folder), "CAPSAN_LIB_DIR": "", **env})
    assert done.returncode == 1 and "error[out-of-bounds]" in done.stderr and "--> blur.cu:" in done.stderr, done.stderr


@pytest.mark.parametrize("source", ["path", "git"])
def test_cargo_install(source, tmp_path):
    assert_runs_the_demo(shutil.copy(package(f"{source}/bin/capsan"), tmp_path / "command"), tmp_path)


def test_the_wheel_needs_no_rust_toolkit_or_gpu(tmp_path):
    wheel, venv = package("capsan-*.whl"), tmp_path / "venv"
    output_of([sys.executable, "-m", "venv", "--without-pip", venv])
    output_of(
        [sys.executable, "-m", "pip", "--python", venv / "bin" / "python", "install", "--no-compile", f"{wheel}[nvcc]"]
    )
    bare = {"PATH": os.defpath, "CUDA_HOME": "", "CUDA_PATH": "", "XDG_CACHE_HOME": str(tmp_path)}
    command = venv / "bin" / "capsan"
    assert_runs_the_demo(command, tmp_path, **bare)

    (tmp_path / "random.cu").write_text(RANDOM)
    done = execute([command, "--nvcc-flags", "-DCOUNT=31 -lcurand", "random.cu"], cwd=tmp_path, env=bare)
    assert done.returncode == 1 and "--> random.cu:5" in done.stderr, done.stderr

    listing = "from importlib.metadata import entry_points; print(entry_points(group='pytest11')['capsan'].value)"
    plugin = output_of([venv / "bin" / "python", "-c", listing]).strip()
    assert any(venv.glob(f"lib/*/site-packages/{plugin.replace('.', '/')}.py"))
    assert (venv / "include" / "capsan.h").read_text() == (ROOT / "include" / "capsan.h").read_text()
    shutil.rmtree(venv)


def test_the_wheel_and_the_libraries_inside_it_are_manylinux_2_28(tmp_path):
    if not any(re.fullmatch(r"CARGO_TARGET_\w+_LINKER", name) for name in os.environ):
        missing("a build with packaging/manylinux.sh")
    assert int(re.search(r"manylinux_2_(\d+)", package("capsan-*.whl").name)[1]) <= 28
    # maturin's audit cannot see the embedded libraries.
    output_of([package("path/bin/capsan"), "doctor", "--cache-dir", tmp_path])
    libraries = list(tmp_path.glob("libraries/*/*.so"))
    versions = re.findall(r"Name: GLIBC_2\.(\d+)", output_of([need("readelf"), "--version-info", *libraries]))
    assert len(libraries) == 3 and max(map(int, versions)) <= 28
