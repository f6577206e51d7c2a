"""Each crate depends only on those that the architecture allows."""

import tomllib

import pytest
from support import ROOT

MAY_USE = {
    "capability": set(),
    "ptx": set(),
    "cuda-abi": set(),
    "order": set(),
    "image": {"ptx"},
    "heap": {"capability"},
    "instrument": {"capability", "ptx"},
    "events": {"capability", "instrument"},
    "pools": {"capability", "cuda-abi", "events"},
    "runtime": {"capability", "cuda-abi", "events", "heap", "image", "instrument", "order", "pools"},
    "cpu-exec": {"ptx"},
    "cpu-device": {"cpu-exec", "cuda-abi", "image", "ptx"},
    "cpu-cudart": {"cuda-abi"},
    "report": set(),
    "cli": {"capability", "events", "image", "instrument", "pools", "report"},
}


@pytest.mark.cpu
@pytest.mark.parametrize("crate", sorted(path.name for path in (ROOT / "crates").iterdir()))
def test_dependencies(crate):
    manifest = tomllib.loads((ROOT / "crates" / crate / "Cargo.toml").read_text())
    used = {name.removeprefix("capsan-") for name in manifest.get("dependencies", {}) if name.startswith("capsan-")}
    assert used <= MAY_USE[crate]
    assert f"| `{crate}` |" in (ROOT / "docs" / "architecture.md").read_text()
