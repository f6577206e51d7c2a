"""Overflow a buffer from nested calls on a thread of its own. It needs nothing but Python and a driver."""

import threading
from ctypes import c_size_t

from replay import call, create


def größe():
    return create("cuMemAlloc_v2", c_size_t(4))  # <- allocated


def fill(address):
    for length in (4, 8):
        yield call("cuMemsetD8_v2", address, 0, c_size_t(length))  # <- filled


def work():
    call("cuCtxSetCurrent", create("cuDevicePrimaryCtxRetain", 0))
    list(fill(größe()))  # <- caller


call("cuInit", 0)
thread = threading.Thread(target=work)
thread.start()
thread.join()
