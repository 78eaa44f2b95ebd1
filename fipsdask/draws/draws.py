"""Draws of a labelled vector, as a lazy array. Simulate first, summarize last."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from fipsdask import limits
from fipsdask.draws import extension, prediction
from fipsdask.draws.chunks import Generation, Sample, first_stage, next_stage, whole_number
from fipsdask.draws.population import Population
from fipsdask.draws.reduction import reduce_draws
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.linalg.sampling import RandomStreams, quantiles_in_place
from fipsdask.model import grids, notebook
from fipsdask.model.inputs import Inputs
from fipsdask.model.operators.matrices import Matrix
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.model.vector import Vector
from fipsdask.runtime.scratch import Scratch


class Draws:
    """Joint draws of the elements of `space`. Nothing is computed until a summary asks."""

    def __init__(self, data: da.Array, space: Space, origin: Generation, population: Population | None = None) -> None:
        self.data = data  # draw x element, chunked along draws alone
        self.space = space
        self.origin = origin
        self._population = population  # None for aggregates and predictions, which are no state

    @property
    def count(self) -> int:
        return int(self.data.shape[0])

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, block: str) -> xr.DataArray:
        """Return the draws of a block or an Unknown, still lazy, with a dimension `draw` and one for each level.

        A block of one element whose level was given no name is a plain number, with the dimension `draw` alone.
        """
        if block not in self.space.blocks and block in self.origin.inputs.parameters.unknowns:
            return self._unknown(block)
        index = self.space[block]
        array = grids.unflatten(self.data[:, self.space.slices[block]], index, block, ("draw",))
        return array.squeeze("label", drop=True) if index.names == ["label"] and len(index) == 1 else array

    def to_xarray(self) -> xr.DataArray:
        """Return the draws of the only block, or else of all blocks along one dimension `element`."""
        block, *others = self.space.blocks
        if not others:
            return self[block]
        return xr.DataArray(
            self.data, xr.Coordinates.from_pandas_multiindex(self.space.index, "element"), ("draw", "element")
        )

    def _unknown(self, name: str) -> xr.DataArray:
        parameters = self.origin.inputs.parameters
        own, by = parameters.positions(name), parameters.unknowns[name].by
        data = da.from_array(self.origin.unknowns[:, own], (self.data.chunks[0], -1))
        if by is None:
            return xr.DataArray(data[:, 0], dims="draw", name=name)
        return xr.DataArray(data, {by: [parameters[k].label for k in own]}, ("draw", by), name)

    def __rmatmul__(self, operator: Operator) -> Draws:
        if not isinstance(operator, Operator):
            return NotImplemented
        step = partial(_apply, operator.on(operator.rows, self.space, "the operator", "", "the draws"))
        product = next_stage("apply operator", step, self.data, operator.rows.size, self.origin)
        return Draws(product, operator.rows, self.origin)

    def predict(
        self,
        forward: Operator | Callable[[np.random.Generator], Any] | None = None,
        obs_cov: Any = None,
        offset: Any = None,
        noise: bool = True,
        *,
        bootstrap: int | bool = False,
        replicate: int = 0,
    ) -> Draws:
        """Return new observations Hx + c + e: at the observed rows, or at those of `forward`.

        e follows obs_cov / gamma at each draw's own Unknowns, and `noise=False` leaves it out. `forward` may be a
        function that makes each draw's rows from a Generator: an Operator, or a mapping of the first three arguments.
        `bootstrap` resamples that many of the rows for each draw, or as many as there are if it is True.
        The same call gives the same numbers, and another `replicate` gives independent ones.
        """
        if forward is None:
            self._require_state("predict the observed rows")
        maker = prediction.RowMaker(self.space, self.origin.gamma, noise, self.origin.inputs.offset is not None)
        given = {"forward": forward, "obs_cov": obs_cov, "offset": offset}
        return Draws(*prediction.predict(self.data, maker, self.origin, given, bootstrap, replicate), self.origin)

    def extend(self, prior: Vector, std: Any = None) -> Draws:
        """Return draws in which blocks have new labels after their old ones. `prior` is the new labels' prior mean.

        They are drawn from the block's prior, given each draw's other elements and Unknowns. Where the block's
        stds vary by label, `std` gives the new labels' (without any Unknown factor), or maps blocks to them.
        """
        population = self._require_state("be extended").with_labels(self.origin.inputs, prior, std)
        data = extension.extend(self.data, self.space, population, self.origin)
        return Draws(data, population.mean.space, self.origin, population)

    def _require_state(self, action: str) -> Population:
        if self._population is None:
            raise InputError(
                f"Only draws of the state can {action}, and these are aggregates or predictions on {self.space}. "
                "Start from the draws that they came from."
            )
        return self._population

    def persist(self) -> Draws:
        """Return these draws held in memory, the cluster's if there is one, so that they are generated only once."""
        return Draws(self.data.persist(), self.space, self.origin, self._population)

    def quantile(self, q: float | Sequence[float]) -> pd.DataFrame:
        """Compute exact quantiles, as np.quantile does: a row per label, and a column per quantile."""
        return quantiles([self], q)[0]

    def _repr_html_(self) -> str:
        return notebook.sizes("Draws", {"labels": self.space.blocks}, {"count": f"{self.count:,}"})

    def __repr__(self) -> str:
        return f"Draws({self.count:,} of {self.space})"


def quantiles(several: Sequence[Draws], q: float | Sequence[float]) -> list[pd.DataFrame]:
    """Compute the quantiles of several Draws at once, so that what they derive from is drawn only once."""
    levels = probabilities(q)
    if not several:
        return []
    found = reduce_draws(
        [draws.data for draws in several], partial(quantiles_in_place, probabilities=levels), several[0].origin.scratch
    )
    columns = pd.Index(levels, name="quantile")
    return [pd.DataFrame(values, draws.space.index, columns) for draws, values in zip(several, found, strict=True)]


def probabilities(q: float | Sequence[float]) -> Floats:
    levels = np.atleast_1d(np.asarray(q, np.float64))
    limits.check(levels.size, limits.QUANTILES, "The count of quantiles")
    if levels.ndim != 1 or not ((levels >= 0) & (levels <= 1)).all():
        raise InputError(f"Quantiles must lie between 0 and 1, such as 0.975 for 97.5%, not {q}.")
    return levels


def _apply(matrix: Matrix, panel: Floats, _: RandomStreams) -> Floats:
    return matrix.times(panel)


def generate(
    source: Callable[[int, int], tuple[Sample, Floats]],
    inputs: Inputs,
    count: int,
    seed: int | None,
    chunk: int,
    scratch: Scratch,
    gamma: float = 1.0,
    chains: int = 1,
) -> Draws:
    """Return lazy draws of the state, made up to `chunk` at a time.

    `source(seed, count)` gives what makes them, and each draw's values of `inputs.parameters`.
    """
    count, chunk = whole_number(count, "count of draws", most=limits.DRAWS), whole_number(chunk, "chunk")
    entropy: Any = np.random.SeedSequence(None if seed is None else whole_number(seed, "seed", 0)).entropy
    sample, unknowns = source(entropy, count)
    origin, space = Generation(inputs, entropy, unknowns, scratch, gamma, min(chains, count)), inputs.prior.space
    return Draws(first_stage(sample, space.size, chunk, origin), space, origin, Population(inputs.prior))
