"""Watch a program's launches on the CPU device. `crates/cpu-device/src/observer.rs` has the protocol."""

import os
import socket
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from io import BufferedRWPair
from pathlib import Path

from support import Run

PAGE = 4096


class Launch:
    """One launch, which waits while it is asked about."""

    def __init__(self, line: str, device: BufferedRWPair) -> None:
        self.module, self.kernel, *sizes, parameters = line.removesuffix("\n").split(" ")
        self.grid, self.block = ([int(size) for size in part] for part in (sizes[:3], sizes[3:6]))
        self.shared, self.parameters = int(sizes[6]), bytes.fromhex(parameters)
        self._device = device
        self._pages: dict[int, bytes] = {}

    def source(self) -> str:
        return self._ask("source").decode()

    def variables(self) -> dict[str, tuple[int, int]]:
        """The address and size of each of its module's variables."""
        rows = (line.split(" ") for line in self._ask("variables").decode().splitlines())
        return {name: (int(address), int(size)) for name, address, size in rows}

    def read(self, address: int, length: int) -> bytes:
        return self._ask(f"read {address} {length}")

    def byte(self, address: int) -> int:
        page, offset = divmod(address, PAGE)
        if page not in self._pages:
            self._pages[page] = self.read(page * PAGE, PAGE)
        if offset >= len(self._pages[page]):
            raise RuntimeError(f"`{self.kernel}` was followed to {address:#x}, where there is no memory")
        return self._pages[page][offset]

    def _ask(self, request: str) -> bytes:
        self._device.write(f"{request}\n".encode())
        self._device.flush()
        return self._device.read(int(self._device.readline()))


def _keep_to_one_core() -> None:
    """The programs that this thread starts then run their blocks in order, so a race ends the same way in every run."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[os.getpid() % len(cores)]})


def observe(start: Callable[[dict[str, str]], Run], should_run: Callable[[Launch], bool]) -> Run:
    """Call `start` with the variables that make a program show each of its launches to `should_run`."""
    pool = ThreadPoolExecutor(initializer=_keep_to_one_core)
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server, pool:
        path = str(Path(folder) / "observer")
        server.bind(path)
        server.listen()
        program = pool.submit(start, {"CAPSAN_CPU_OBSERVER": path})
        # A program that launches nothing never connects.
        program.add_done_callback(lambda _: server.shutdown(socket.SHUT_RD))
        try:
            connection, _ = server.accept()
        except OSError:
            return program.result()
        with connection, connection.makefile("rwb") as device:
            for line in iter(device.readline, b""):
                device.write(b"run\n" if should_run(Launch(line.decode(), device)) else b"skip\n")
                device.flush()
        return program.result()
