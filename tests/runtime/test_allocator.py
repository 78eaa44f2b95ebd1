"""Page faults under the allocator setting that Dask gives its workers."""

import os
import platform
import subprocess
import sys

import pytest
from distributed.config import defaults

COUNT_FAULTS = """
import resource
from fipsdask.runtime.allocator import reuse_small_buffers

reuse_small_buffers()
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
for _ in range(200):
    bytearray(2**20).reverse()
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_buffers_are_reused_unless_the_user_chose_otherwise():
    def faults(trim):
        environment = os.environ | {"MALLOC_TRIM_THRESHOLD_": str(trim)}
        return int(subprocess.check_output([sys.executable, "-c", COUNT_FAULTS], env=environment))

    usual = defaults["distributed"]["nanny"]["pre-spawn-environ"]["MALLOC_TRIM_THRESHOLD_"]
    assert 20 * faults(usual) < faults(0)
