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


LARGE_BUFFERS = """
import resource, threading, psutil
from fipsdask.runtime.allocator import reuse_large_buffers, reuse_small_buffers

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(20):
        b"x" * 2**24
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

def task():
    reuse_small_buffers("read")
    before = psutil.Process().memory_info().rss
    reuse_large_buffers()
    reuse_small_buffers("read")
    within = faults()
    reuse_small_buffers("solve")
    print(within, psutil.Process().memory_info().rss - before, faults())

threading.Thread(target=task).start()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_large_buffers_are_reused_in_a_workers_thread_until_the_stage_ends():
    environment = os.environ | {"MALLOC_TRIM_THRESHOLD_": "65536"}
    within, kept, after = map(
        int, subprocess.check_output([sys.executable, "-c", LARGE_BUFFERS], env=environment).split()
    )
    assert 5 * within < after
    assert kept < 2**23
