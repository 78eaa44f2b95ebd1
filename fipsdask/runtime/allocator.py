"""Let a worker's allocator reuse buffers.

Under Dask's default, glibc hands back all that is freed, and each new buffer pays to fault its pages in again.
That makes reading a NetCDF file take half as long again. Any other setting is the user's, and stays.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

DASK_TRIM = "65536"  # what a nanny sets unless told otherwise
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3
SMALL = {M_TRIM_THRESHOLD: 2**24, M_TOP_PAD: 2**17, M_MMAP_THRESHOLD: 2**22}
# The most that glibc itself goes up to. Without the pad, a thread gives up each of its heaps as soon as it is empty.
LARGE = {M_TRIM_THRESHOLD: 2**26, M_TOP_PAD: 2**26, M_MMAP_THRESHOLD: 2**25}


@cache
def _glibc() -> ctypes.CDLL | None:
    is_ours = os.environ.get("MALLOC_TRIM_THRESHOLD_") == DASK_TRIM and platform.libc_ver()[0] == "glibc"
    return ctypes.CDLL(None) if is_ours else None


def _set(options: dict[int, int]) -> None:
    if library := _glibc():
        for option, value in options.items():
            library.mallopt(option, value)


@cache
def reuse_small_buffers() -> None:
    _set(SMALL)


@contextmanager
def reusing_large_buffers() -> Iterator[None]:
    """Keep them for a task that goes through many files of one size, and hand them back when it ends."""
    _set(LARGE)
    try:
        yield
    finally:
        _set(SMALL)
        if library := _glibc():
            library.malloc_trim(0)
            bytearray(2**20)  # the top of a thread's heap goes back only when a buffer is freed
