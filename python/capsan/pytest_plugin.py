"""Under `capsan pytest`, fails the test during which a finding occurred. Without capsan it does nothing."""

from __future__ import annotations

import ctypes
import os
import socket
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pluggy import Result


def pytest_configure(config: pytest.Config) -> None:
    folder = os.environ.get("CAPSAN_RUN")
    # The symbol is missing with --no-check.
    if folder and hasattr(ctypes.CDLL(None), "capsan_flush"):
        config.pluginmanager.register(Watcher(Path(folder) / "findings"), "capsan-watcher")


class Watcher:
    """Asks the command for new findings after each phase of each test."""

    def __init__(self, address: Path) -> None:
        self.address = address
        self.flush = ctypes.CDLL(None).capsan_flush
        # Plugins that keep tests off the network replace the class later.
        self.socket = socket.socket

    def take_findings(self, test: str) -> str:
        """The text of what this process and its children did wrong since the last call."""
        # Kernels that the test left running must finish, or the next test would get the blame.
        self.flush()
        with self.socket(socket.AF_UNIX) as connection:
            connection.connect(os.fspath(self.address))
            connection.sendall(f"{os.getpid()} {test}".encode(errors="replace"))
            connection.shutdown(socket.SHUT_WR)
            with connection.makefile(encoding="utf-8") as answer:
                return answer.read().rstrip()

    def pytest_collection_finish(self) -> None:
        # What importing a module did is no test's fault. It still fails the run as a whole.
        self.take_findings("(collection)")

    # Outermost, so that it has the last word over xfail.
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Result[pytest.TestReport], None]:
        report = (yield).get_result()
        findings = self.take_findings(item.nodeid)
        if not findings:
            return
        if report.failed:
            report.sections.append(("capsan", findings))
        else:
            report.outcome = "failed"
            report.longrepr = findings
            vars(report).pop("wasxfail", None)
