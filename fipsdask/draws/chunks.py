"""The graphs of draws: one task makes each chunk, and each later stage maps a chunk to a chunk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from numbers import Integral
from typing import Any
from weakref import WeakValueDictionary

import dask.array as da
import numpy as np
import pandas as pd
import xxhash
from dask.task_spec import Task, TaskRef

from fipsdask import limits
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, ValueOrRef, fetch, offsets, spans
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.model.inputs import Inputs
from fipsdask.model.space import Space
from fipsdask.model.unknown import Parameter, Parameters
from fipsdask.runtime.graphs import on_top_of, task_name
from fipsdask.runtime.scratch import Scratch

CHUNK_ENTRIES = 2**24  # the most in a chunk of a later stage

type Sample = Callable[[RandomStreams], Floats]
"""Returns a panel with a column per draw."""

type Step = Callable[[Floats, RandomStreams], Floats]
"""Maps one such panel, which it must not change, to another."""

_folders: WeakValueDictionary[str, Scratch] = WeakValueDictionary()  # by the name of each stage's tasks


@dataclass(frozen=True, eq=False)
class Generation:
    """What all Draws that derive from one generation share."""

    inputs: Inputs
    seed: int
    unknowns: Floats  # draw x `inputs.parameters`
    scratch: Scratch
    gamma: float = 1.0
    chains: int = 1  # that the draws come from, one after another, in the lengths that `np.array_split` gives
    attrs: dict[str, str] = field(default_factory=dict)  # that name an approximation, for whatever is made of them

    def values_of(self, wanted: Parameters) -> Floats:
        """Return draw x `wanted`. A number that the problem lacks, such as a new site's, comes from its prior."""
        known = self.inputs.parameters
        Parameters([*known, *wanted])  # refuses another Unknown under a known name
        columns = dict(zip(known, self.unknowns.T, strict=True))
        new, count = Parameters(p for p in wanted if p not in columns), len(self.unknowns)
        columns |= zip(new, new.prior_draws(RandomStreams(self.seed, slice(0, count))).T, strict=True)
        return np.array([columns[p] for p in wanted]).reshape(len(wanted), count).T


def first_stage(sample: Sample, size: int, chunk: int, origin: Generation) -> da.Array:
    """Return lazy draw x `size`, of which `sample` makes up to `chunk` at a time."""
    name, held, sizes = task_name("draw"), origin.scratch.share(sample), _split(len(origin.unknowns), chunk)
    tasks = {
        (name, k, 0): Task(
            (name, k, 0), _draw, held, RandomStreams(origin.seed, draws, origin.unknowns[draws]), origin.scratch
        )
        for k, draws in enumerate(spans(offsets(sizes)))
    }
    _folders[name] = origin.scratch
    return da.Array(tasks, name, (sizes, (size,)), meta=np.empty((0, 0)))


def next_stage(
    stage: str,
    step: Step,
    data: da.Array,
    size: int,
    origin: Generation,
    unknowns: Sequence[Parameter] = (),
    height: int = 0,
    salt: Callable[[], int] | None = None,
) -> da.Array:
    """Return lazy draw x `size`. The step's streams hold the values of `unknowns`, and it works on `height` rows.

    One task calls `salt` before the others start, and each of its 64-bit results gives other streams.
    """
    most = max(CHUNK_ENTRIES // max(size, height, 1), 1)
    if data.chunksize[0] > most:
        data = data.rechunk({0: tuple(part for whole in data.chunks[0] for part in _split(whole, most))})
    name, held, values = task_name(stage), origin.scratch.share((step, salt)), origin.values_of(Parameters(unknowns))
    noises = (RandomStreams(origin.seed, draws, values[draws]) for draws in spans(offsets(data.chunks[0])))
    seeding = Task(task_name("seed"), _salted_seed, held, origin.seed)
    seed = origin.seed if salt is None else seeding.ref()
    tasks: dict[Any, Task] = {
        (name, k, 0): Task((name, k, 0), _advance, held, TaskRef((data.name, k, 0)), noise, seed, origin.scratch)
        for k, noise in enumerate(noises)
    }
    if salt is not None:
        tasks[seeding.key] = seeding
    _folders[name] = origin.scratch
    return da.Array(on_top_of([data], name, tasks), name, (data.chunks[0], (size,)), meta=np.empty((0, 0)))


def scratch_behind(arrays: Sequence[da.Array]) -> Scratch | None:
    """Return the scratch folder of the draws that some arrays derive from, which every worker is known to see."""
    return next((_folders[name] for array in arrays for name in array.dask.layers if name in _folders), None)


def default_chunk(count: int, panel: int, slots: int) -> int:
    """Return how many draws one task makes: what fits a panel, gives every thread as many, and is never all."""
    count, slots = whole_number(count, "count of draws", most=limits.DRAWS), max(slots, 2)
    return ceil(count / (slots * ceil(count / (slots * max(panel, 1)))))


def whole_number(value: Any, what: str, least: int = 1, most: int | None = None) -> int:
    if not isinstance(value, Integral) or value < least:
        raise InputError(f"The {what} must be a whole number of at least {least}, not {value!r}.")
    if most is not None:
        limits.check(int(value), most, f"The {what}")
    return int(value)


def fingerprint(*parts: Space | np.ndarray) -> str:
    """Return a digest of labels and numbers. As part of a purpose, it gives them random streams of their own."""
    digest = xxhash.xxh3_64()
    for part in parts:
        numbers = pd.util.hash_pandas_object(part.index).to_numpy() if isinstance(part, Space) else part
        digest.update(np.ascontiguousarray(numbers).ravel().view(np.uint8).data)
    return digest.hexdigest()


def _split(size: int, most: int) -> tuple[int, ...]:
    return tuple(min(most, size - start) for start in range(0, size, most))


def _draw(sample: ValueOrRef[Sample], noise: RandomStreams, _keeps_files: Scratch) -> Floats:
    return fetch(sample)(noise).T


def _salted_seed(held: ValueOrRef[tuple[Step, Callable[[], int]]], seed: int) -> int:
    _, salt = fetch(held)
    return seed << 64 | salt()


def _advance(
    held: ValueOrRef[tuple[Step, object]], chunk: Floats, noise: RandomStreams, seed: int, _keeps_files: Scratch
) -> Floats:
    step, _ = fetch(held)
    return step(chunk.T, replace(noise, seed=seed)).T
