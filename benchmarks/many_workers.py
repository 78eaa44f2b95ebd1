"""What moves when the same problem is solved on 2 and on 32 real workers. It takes 10 GB of memory."""

import os
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client, Worker

import fipsdask as fd
from benchmarks import workloads
from benchmarks.harness import Setting, cluster, report
from benchmarks.workloads import Workload


def _count_mapped_files(dask_worker: Worker) -> None:
    """Blocks and tiles are mapped, which the system does not count as reading. Each mapping counts in full here."""
    counts = dask_worker.extensions["mapped"] = Counter()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "mmap.__new__" and arguments[0] >= 0:
            counts["read"] += os.fstat(arguments[0]).st_size

    sys.addaudithook(note)


def _bytes_so_far(dask_worker: Worker) -> dict[str, float]:
    io = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    read, sent = dask_worker.extensions["mapped"]["read"], dask_worker.transfer_outgoing_bytes_total
    return {"written": int(io["wchar"]), "read": read, "sent": sent}


def _totals(client: Client) -> Counter[str]:
    totals = Counter(tasks=client.cluster.scheduler.n_tasks)
    for own in client.run(_bytes_so_far).values():
        totals.update(own)
    totals.update({"scheduler": client.run_on_scheduler(time.thread_time)})
    return totals


def _error(work: Workload, mean: np.ndarray) -> float:
    """Return the gradient of the cost at a mean, relative to that at the prior. It is zero at the answer."""
    forward = work.forward.astype(np.float64)

    def gradient(state: np.ndarray) -> float:
        pull = forward.T @ ((work.obs - forward @ state) / work.obs_std**2)
        return float(np.linalg.norm(pull - (state - work.prior) / work.prior_std**2))

    return gradient(mean) / gradient(work.prior)


def many_workers(setting: Setting) -> None:
    """m 10,000 and n 6,400 on 2 and on 32 workers: the answer, the bytes that move, and the scheduler's time."""
    rng, store, written = setting.rng(), setting.folder / "p.zarr", []
    work = Workload.around(workloads.dense_forward(setting.vary(10_000), setting.vary(6_400), rng) - 0.5, rng)
    work.problem().to_zarr(store)
    for workers in (2, 32):
        with cluster(workers, "4GB") as client:
            client.run(_count_mapped_files)
            before = _totals(client)
            posterior = fd.solve(fd.open_problem(store), "state", workdir=setting.folder / str(workers))
            used = _totals(client) - before
        written.append(used["written"])
        moved = ", ".join(f"{used[name] / 1e6:,.0f} MB {name}" for name in ("written", "read", "sent"))
        each = used["scheduler"] / used["tasks"]
        print(f"{workers} workers: {moved}; {used['tasks']} tasks, {1e3 * each:.1f} ms of the scheduler for each")
        error = _error(work, posterior.mean.values)
        report(f"{workers} workers: gradient", f"{error:.1e} of the prior's", "< 1e-10", error < 1e-10)
    report("32 workers: written", f"{written[1] / written[0]:.2f} times that of 2", "2", written[1] <= 2 * written[0])
