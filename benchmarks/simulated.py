"""The state method's own task graphs for a large stored problem, with checkpoints, replayed on simulated workers."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from dask.task_spec import Task

import fipsdask as fd
from benchmarks.harness import Setting, report
from benchmarks.replay import Rates, makespan
from benchmarks.workloads import Workload
from fipsdask.linalg.arrays import cut, refined
from fipsdask.linalg.tiles import Tile, lower_triangle, tile_work
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian import factorization
from fipsdask.solvers.planning.plan import Plan
from fipsdask.solvers.statistics import reduction, teams
from fipsdask.solvers.statistics.checkpoints import Keeper
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.solvers.statistics.reducer import Reduction
from fipsdask.store.forward import StoredForward

M, N, HEIGHT = 3_000_000, 24_000, 256
WORKERS = (1, 2, 10, 50, 100, 500)
DISK, SLOW_DISK, NETWORK = 1e9, 2e8, 1.25e9  # bytes a second, for each worker

type Graph = dict[Any, Task]


def stored_problem(folder: Path) -> fd.Problem:
    """Return a problem whose blocks of H are described as in a store, though their files do not exist."""
    entries = []
    for k, rows in enumerate(cut(M, HEIGHT)):
        shape = [rows.stop - rows.start, N]
        values = {"array": f"forward-{k}", "dtype": "<f4", "shape": shape, "xxh3": f"{k:016x}"}
        entries.append({"rows": shape[0], "span": [0, N], "values": values})
    return Workload(StoredForward(folder, entries, N, True), np.ones(M), 3.0, np.ones(N), 0.5).problem()


@dataclass(frozen=True)
class Recording:
    """What the client does for one count of workers: its own seconds, and the graphs that it sends."""

    plan: Plan
    client_seconds: float
    rounds: list[Graph]
    factor: Graph

    @classmethod
    def of(cls, folder: Path, workers: int) -> Recording:
        problem, rounds, start = stored_problem(folder), list[Graph](), time.thread_time()
        plan = fd.plan(problem, workers=workers, memory="8GB")

        def record(_: str, graph: Graph, keys: list[Any]) -> list[None]:
            rounds.append(graph)
            return [None] * len(keys)

        with Scratch(folder) as scratch, patch.object(teams, "run", record):
            data = Pass(problem, plan, scratch, folder)
            setting = Reduction(problem.prior.values, plan.edges, plan.batch_entries, None, 1, 0.0)
            keeper, pieces = Keeper.of(data, setting), reduction.pieces(problem.row_pass, plan)
            if plan.rounds:
                list(teams.reduce_in_rounds(data, pieces, setting, reduction._keep, keeper))
            else:
                rounds.append({k: Task(k, reduction._reduce_and_keep, *piece) for k, piece in enumerate(pieces)})
            edges, kept = refined(plan.edges, plan.tile), data.checkpoints_of("factor")
            ahead = scratch if factorization.looks_ahead(workers, len(edges) - 1) else None
            factor = factorization.cholesky_graph(None, edges, scratch, "cholesky", kept, ahead)
        return cls(plan, time.thread_time() - start, rounds, factor)


@dataclass
class Replay:
    """Prices each task from its arguments, and counts its bytes. No read overlaps with work, or hits a cache."""

    recording: Recording
    rates: Rates
    disk: float
    read: float = 0.0
    written: float = 0.0
    sent: float = 0.0
    tasks: int = 0
    patches: dict[int, list[Tile]] = field(default_factory=dict)  # of each team in the graph at hand

    def stages(self) -> dict[str, float]:
        """Return the seconds of each stage."""
        plan, rounds = self.recording.plan, self.recording.rounds
        tiles, size = lower_triangle(len(plan.edges) - 1), 8.0 * plan.gram_tile**2
        terms = 1 if plan.rounds else plan.shares
        passing = sum(self._run(graph, self._pass_task) for graph in rounds)
        # The pieces' tiles are summed or copied into the scratch folder, and written as one checkpoint.
        sums = self._map(tiles, lambda: self._files(terms * size, size) + terms * size / self.rates.added)
        sums += self._map(tiles, lambda: self._files(size, size))
        factor = self._run(self.recording.factor, self._factor_task)
        triangle = 4.0 * N * (N + plan.tile)
        solve = self._map([0], lambda: self._files(triangle + N / plan.gram_tile * size, 0))
        solve += 2 * triangle / self.rates.solved
        return {
            "client": self.recording.client_seconds,
            "pass": passing,
            "sums": sums,
            "factor": factor,
            "solve": solve,
        }

    def _run(self, graph: Graph, cost: Callable[[Task], float]) -> float:
        self.tasks += len(graph)
        self.patches = {key[1]: task.args[1] for key, task in graph.items() if task.func is teams._reduce}
        return makespan(graph, cost, self.recording.plan.resources.slots, 1 / self.rates.tasks)

    def _map(self, items: Iterable[Any], cost: Callable[[], float]) -> float:
        return self._run({k: Task(k, cost) for k, _ in enumerate(items)}, lambda task: task.func())

    def _files(self, read: float, written: float) -> float:
        self.read, self.written = self.read + read, self.written + written
        return (read + written) / self.disk

    def _bytes(self, tiles: list[Tile]) -> float:
        return 8.0 * len(tiles) * self.recording.plan.gram_tile**2

    def _pass_task(self, task: Task) -> float:
        rates = self.rates
        if task.func is teams._add:
            self.sent += (size := self._bytes(self.patches[task.key[1]]))
            return size / NETWORK + size / rates.added
        if task.func is teams._save:  # priced as in a later round, which adds the sums of the one before
            size = self._bytes(self.patches[task.key[1]])
            is_later = len(self.recording.rounds) > 1
            return self._files(size * is_later, size) + (1 + is_later) * size / rates.added
        blocks, tiles = task.args[:2]
        rows, size = len(blocks) * M / np.ceil(M / HEIGHT), self._bytes(tiles)
        work, forward = rows * self.recording.plan.gram_tile**2 * sum(map(tile_work, tiles)), 4.0 * rows * N
        seconds = work / rates.gram + forward / rates.prepared + size / rates.added + self._files(forward, 0)
        seconds += forward / rates.vectors if (0, 0) in tiles else 0.0
        if task.func is teams._reduce:
            return float(seconds)
        checkpoints = 1 + int(seconds * reduction.WRITING_SHARE * reduction.DISK_BYTES / size)
        return float(seconds + self._files(0, checkpoints * size))

    def _factor_task(self, task: Task) -> float:
        rows, columns, pairs = task.args[3:6]
        side, is_diagonal, products = rows.stop - rows.start, rows == columns, len(pairs.args)
        size, is_last = 8.0 * side**2, task.func is factorization._finish
        if is_last and task.args[6] is not None:
            products = factorization.LAST_COLUMNS
        seconds = products * (1 if is_diagonal else 2) * side**3 / self.rates.product + size / self.rates.added
        read = 1 + products * (1 if is_diagonal else 2) + (is_last and not is_diagonal)
        seconds += is_last * side**3 / (3 if is_diagonal else 1) / self.rates.triangular
        return float(seconds + self._files(read * size, (1 + is_last) * size))  # a finished tile is also a checkpoint


def simulated(setting: Setting) -> None:
    """The task graphs of n 24,000 and m 3 million, replayed on 1 to 500 simulated workers with measured rates."""
    recordings = [Recording.of(setting.folder, workers) for workers in WORKERS]
    plan = recordings[-1].plan
    rates = Rates.measured(N, HEIGHT, plan.gram_tile, refined(plan.edges, plan.tile)[1])
    print("rates a second: " + ", ".join(f"{name} {rate:.3g}" for name, rate in vars(rates).items()))
    efficiencies = {}
    for disk in (DISK, SLOW_DISK):
        print(f"with {disk / 1e9:g} GB/s of storage for each worker")
        alone = sum(Replay(recordings[0], rates, disk).stages().values())
        for workers, recording in zip(WORKERS, recordings, strict=True):
            replay = Replay(recording, rates, disk)
            seconds = sum((stages := replay.stages()).values())
            efficiencies[disk] = alone / workers / seconds
            print(
                f"{workers:>4} workers: {seconds:,.0f} s, {efficiencies[disk]:.0%}; {replay.tasks:,} tasks; GB "
                f"{replay.read / 1e9:,.0f} read, {replay.sent / 1e9:,.0f} sent, {replay.written / 1e9:,.0f} written, "
                f"{recording.plan.disk_bytes / 1e9:.0f} planned; "
                + ", ".join(f"{name} {value:,.1f}" for name, value in stages.items())
            )
    figure = f"{efficiencies[DISK]:.0%} efficient on {WORKERS[-1]} workers"
    report("simulated", figure, "70%", efficiencies[DISK] >= 0.7)
