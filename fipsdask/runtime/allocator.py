"""Let a worker's allocator reuse small buffers."""

import ctypes
import os
import platform
from functools import cache

DASK_TRIM = "65536"  # what a nanny sets unless told otherwise
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES, SMALL_BYTES = 2**24, 2**22


@cache
def reuse_small_buffers() -> None:
    """Under Dask's default, glibc hands back all that is freed, and each new buffer pays to fault its pages in again.

    That makes reading a small NetCDF file take half as long again. Any other setting is the user's, and stays.
    """
    if os.environ.get("MALLOC_TRIM_THRESHOLD_") == DASK_TRIM and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
        mallopt(M_MMAP_THRESHOLD, SMALL_BYTES)
