"""Let a worker's allocator reuse buffers.

Under Dask's default, glibc hands back all that is freed, and each new buffer pays to fault its pages in again.
That makes reading a NetCDF file take half as long again. Any other setting is the user's, and stays.
"""

import ctypes
import os
import platform
from functools import cache, lru_cache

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


@lru_cache(maxsize=1)
def reuse_small_buffers(stage: str = "") -> None:
    """Call this before each task. It acts at the first of a stage, and so ends `reuse_large_buffers`."""
    _set(SMALL)
    bytearray(2**20)  # what a thread has kept beyond the limit goes back only when it frees a buffer


def reuse_large_buffers() -> None:
    """Keep them until the stage ends, for tasks that go through many files of one size."""
    _set(LARGE)
