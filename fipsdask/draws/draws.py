"""Draws of a labelled vector, as a lazy array. Simulate first, summarize last."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask.task_spec import Task, TaskRef

from fipsdask.draws.reduction import reduce_draws
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Held, fetch, spans
from fipsdask.linalg.sampling import Noise, draws_per_stream, quantiles_in_place
from fipsdask.model import grids
from fipsdask.model.inputs import Inputs
from fipsdask.model.matrices import Matrix
from fipsdask.model.operator import Operator
from fipsdask.model.space import Space
from fipsdask.runtime.graphs import on_top_of, task_name
from fipsdask.runtime.shelf import Shelf

CHUNK_ENTRIES = 2**24  # the most in a chunk of W @ draws


@dataclass(frozen=True, eq=False)
class Origin:
    """What all Draws that derive from one generation share."""

    inputs: Inputs
    seed: int
    unknowns: Floats  # draw x `inputs.parameters`
    shelf: Shelf


class Draws:
    """Joint draws of the elements of `space`. Nothing is computed until a summary asks."""

    def __init__(self, data: da.Array, space: Space, origin: Origin) -> None:
        self.data = data  # draw x element, chunked along draws alone
        self.space = space
        self.origin = origin

    @property
    def count(self) -> int:
        return int(self.data.shape[0])

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, block: str) -> xr.DataArray:
        """Return the draws of a block or an Unknown, still lazy, with a dimension `draw` and one for each level."""
        if block not in self.space.blocks and block in self.origin.inputs.parameters.unknowns:
            return self._unknown(block)
        index = self.space[block]
        return grids.unflatten(self.data[:, self.space.slices[block]], index, block, ("draw",))

    def _unknown(self, name: str) -> xr.DataArray:
        parameters = self.origin.inputs.parameters
        own, by = parameters.positions(name), parameters.unknowns[name].by
        data = da.from_array(self.origin.unknowns[:, own], (self.data.chunks[0], -1))
        if by is None:
            return xr.DataArray(data[:, 0], dims="draw", name=name)
        return xr.DataArray(data, {by: [parameters[k].label for k in own]}, ("draw", by), name)

    def __rmatmul__(self, operator: Operator) -> "Draws":
        if not isinstance(operator, Operator):
            return NotImplemented
        matrix = self.origin.shelf.share(operator.on(operator.rows, self.space, "the operator", "", "the draws"))
        data, most = self.data, max(CHUNK_ENTRIES // max(operator.rows.size, 1), 1)
        if data.chunksize[0] > most:
            data = data.rechunk({0: tuple(s for size in data.chunks[0] for s in _split(size, most))})
        name = task_name("apply operator")
        tasks = {
            (name, k, 0): Task((name, k, 0), _apply, matrix, TaskRef((data.name, k, 0)), self.origin.shelf)
            for k in range(data.numblocks[0])
        }
        graph = on_top_of([data], name, tasks)
        product = da.Array(graph, name, (data.chunks[0], (operator.rows.size,)), meta=np.empty((0, 0)))
        return Draws(product, operator.rows, self.origin)

    def quantile(self, q: float | Sequence[float]) -> pd.DataFrame:
        """Compute exact quantiles, as np.quantile does: a row per label, and a column per quantile."""
        return quantiles([self], q)[0]

    def __repr__(self) -> str:
        return f"Draws({self.count:,} of {self.space})"


def quantiles(several: Sequence[Draws], q: float | Sequence[float]) -> list[pd.DataFrame]:
    """Compute the quantiles of several Draws at once, so that what they derive from is drawn only once."""
    levels = probabilities(q)
    if not several:
        return []
    found = reduce_draws(
        [draws.data for draws in several], partial(quantiles_in_place, probabilities=levels), several[0].origin.shelf
    )
    columns = pd.Index(levels, name="quantile")
    return [pd.DataFrame(values, draws.space.index, columns) for draws, values in zip(several, found, strict=True)]


def probabilities(q: float | Sequence[float]) -> Floats:
    levels = np.atleast_1d(np.asarray(q, np.float64))
    if levels.ndim != 1 or not ((levels >= 0) & (levels <= 1)).all():
        raise InputError(f"Quantiles must lie between 0 and 1, such as 0.975 for 97.5%, not {q}.")
    return levels


def _split(size: int, most: int) -> list[int]:
    return [min(most, size - start) for start in range(0, size, most)]


def _apply(matrix: Held[Matrix], chunk: Floats, _keeps_files: Shelf) -> Floats:
    return fetch(matrix).times(chunk.T).T


def generate(
    sample: Callable[[Noise], Floats],
    inputs: Inputs,
    count: int,
    seed: int | None,
    chunk: int,
    shelf: Shelf,
    draw_unknowns: Callable[[int, int], Floats],
) -> Draws:
    """Return lazy draws of the state, of which `sample` makes up to `chunk` at a time, as the columns of a panel.

    `draw_unknowns(seed, count)` gives each draw's values of `inputs.parameters`.
    """
    for what, value, least in (("count of draws", count, 1), ("chunk", chunk, 1), ("seed", seed or 0, 0)):
        if not isinstance(value, Integral) or value < least:
            raise InputError(f"The {what} must be a whole number of at least {least}, not {value!r}.")
    entropy: Any = np.random.SeedSequence(seed).entropy
    name, held, sizes = task_name("draw"), shelf.share(sample), _split(int(count), int(chunk))
    space, unknowns = inputs.prior.space, draw_unknowns(entropy, count)
    tasks = {
        (name, k, 0): Task((name, k, 0), _draw, held, Noise(entropy, draws, unknowns[draws]), shelf)
        for k, draws in enumerate(spans(np.cumsum([0, *sizes])))
    }
    data = da.Array(tasks, name, (tuple(sizes), (space.size,)), meta=np.empty((0, 0)))
    return Draws(data, space, Origin(inputs, entropy, unknowns, shelf))


def default_chunk(count: int, size: int, panel: int, slots: int) -> int:
    """Return how many draws one task makes: whole streams that fit a panel, and never all the draws."""
    chunk, stream = min(panel, -(-count // max(slots, 2))), draws_per_stream(size)
    return max(chunk - chunk % stream if chunk > stream else chunk, 1)


def _draw(sample: Held[Callable[[Noise], Floats]], noise: Noise, _keeps_files: Shelf) -> Floats:
    return fetch(sample)(noise).T
