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
    """Random draws of the state, or of what follows from it. Nothing is computed until a summary asks.

    They come from `Posterior.draws` and `Problem.draws`. ``W @ draws`` gives draws of aggregates, and ``draws[name]``
    gives a block or an Unknown as a lazy DataArray with a dimension "draw". All that comes from one Draws stays joint,
    so compute any function in each draw, and `summarize` it last.

    Attributes
    ----------
    data : dask.array.Array
        The values, with a row for each draw and a column for each label.
    space : Space
        The labels.

    Examples
    --------
    >>> posterior = fd.solve(fd.examples.two_regions())
    >>> draws = posterior.draws(1000, seed=1)
    >>> flux = draws["flux"]
    >>> north_leads = flux.sel(region="north") > 1.2 * flux.sel(region="south")
    >>> round(float(north_leads.mean()), 1)  # its probability
    0.7
    """

    def __init__(self, data: da.Array, space: Space, origin: Generation, population: Population | None = None) -> None:
        self.data = data  # draw x element, chunked along draws alone
        self.space = space
        self.origin = origin
        self._population = population  # None for aggregates and predictions, which are no state

    @property
    def count(self) -> int:
        """The number of draws.

        Examples
        --------
        >>> draws.count
        1000
        """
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
        array.attrs |= self.origin.attrs
        return array.squeeze("label", drop=True) if index.names == ["label"] and len(index) == 1 else array

    def to_xarray(self) -> xr.DataArray:
        """Return the draws as a lazy DataArray with a dimension "draw".

        Returns
        -------
        xarray.DataArray
            A single block has a dimension for each of its levels. Several blocks lie along one dimension "element".

        Examples
        --------
        >>> draws.to_xarray().dims
        ('draw', 'region')
        """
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
        """Return draws of new observations, Hx + c + e, at the observed rows or at new ones.

        The error e has the covariance `obs_cov` over the posterior's gamma, at each draw's own Unknowns.

        Parameters
        ----------
        forward : Operator or function, optional
            The new rows of H, whose columns are the labels of the draws. By default they are the observed rows. A
            function makes each draw's rows from a NumPy Generator. It returns an Operator, or a mapping of `forward`,
            `obs_cov` and `offset`, with the same row labels and Unknowns each time.
        obs_cov : covariance model, optional
            The errors of new rows, which they need unless `noise` is False. An Unknown that the problem lacks, such as
            the std of a new site, is drawn from its prior.
        offset : optional
            The offset of new rows, which they need if the problem has one.
        noise : bool, default True
            Whether to add the error e. Without it, the draws are of the fitted values.
        bootstrap : int or bool, default False
            How many of the rows to resample for each draw, or True for as many as there are. Each keeps its offset and
            its std, and gets independent noise. They form the block "bootstrap", by "row".
        replicate : int, default 0
            The same call gives the same noise, and another number here gives independent noise.

        Returns
        -------
        Draws

        Examples
        --------
        >>> draws.predict().quantile([0.1, 0.9]).round()
        quantile      0.1   0.9
        block site
        ch4   hill   10.0  14.0
              coast   8.0  11.0
              town   20.0  23.0
        """
        if forward is None:
            self._require_state("predict the observed rows")
        maker = prediction.RowMaker(self.space, self.origin.gamma, noise, self.origin.inputs.offset is not None)
        given = {"forward": forward, "obs_cov": obs_cov, "offset": offset}
        return Draws(*prediction.predict(self.data, maker, self.origin, given, bootstrap, replicate), self.origin)

    def extend(self, prior: Vector, std: Any = None) -> Draws:
        """Return draws in which blocks have new labels after their old ones, such as a new site or a later year.

        The new elements are drawn from the block's prior, given each draw's other elements and Unknowns. A flat block,
        an explicit matrix and labels that exist are refused.

        Parameters
        ----------
        prior : Vector
            The prior mean of the new labels.
        std : float, array, Series, Vector or mapping, optional
            Where a block's stds vary by label, those of the new labels, without any Unknown factor. A mapping gives
            them by block.

        Returns
        -------
        Draws

        Examples
        --------
        >>> east = fd.Vector(5.0, fd.Space({"flux": pd.Index(["east"], name="region")}))
        >>> draws.extend(east).space["flux"].tolist()
        ['north', 'south', 'east']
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
        """Return these draws held in memory, so that they are generated only once.

        Otherwise each summary generates them again. On a cluster they are held by the workers.

        Returns
        -------
        Draws

        Examples
        --------
        >>> draws.persist()
        Draws(1,000 of Space(flux: 2 by region))
        """
        return Draws(self.data.persist(), self.space, self.origin, self._population)

    def quantile(self, q: float | Sequence[float]) -> pd.DataFrame:
        """Compute the exact quantiles of each element, interpolated as ``np.quantile`` does.

        Parameters
        ----------
        q : float or list of float
            The probabilities, from 0 to 1.

        Returns
        -------
        pandas.DataFrame
            It has a row for each label and a column for each quantile.

        Examples
        --------
        >>> draws.quantile([0.025, 0.975]).round()
        quantile      0.025  0.975
        block region
        flux  north    11.0   13.0
              south     8.0   11.0
        """
        return quantiles([self], q)[0]

    def _repr_html_(self) -> str:
        return notebook.sizes("Draws", {"labels": self.space.blocks}, {"count": f"{self.count:,}"} | self.origin.attrs)

    def __repr__(self) -> str:
        named = "".join(f", {value} {name}" for name, value in self.origin.attrs.items())
        return f"Draws({self.count:,} of {self.space}{named})"


def quantiles(several: Sequence[Draws], q: float | Sequence[float]) -> list[pd.DataFrame]:
    """Compute the quantiles of several Draws at once, so that what they share is drawn only once.

    Parameters
    ----------
    several : list of Draws
        Such as different aggregates of the same draws.
    q : float or list of float
        The probabilities, from 0 to 1.

    Returns
    -------
    list of pandas.DataFrame
        A table for each, as `Draws.quantile` gives it.

    Examples
    --------
    >>> draws = fd.solve(fd.examples.two_regions()).draws(1000, seed=1)
    >>> regions, total = fd.quantiles([draws, fd.aggregate.sum(draws.space) @ draws], [0.1, 0.9])
    >>> total.round().to_numpy()
    array([[21., 23.]])
    """
    levels = probabilities(q)
    if not several:
        return []
    found = reduce_draws(
        [draws.data for draws in several], partial(quantiles_in_place, probabilities=levels), several[0].origin.scratch
    )
    columns = pd.Index(levels, name="quantile")
    tables = [pd.DataFrame(values, draws.space.index, columns) for draws, values in zip(several, found, strict=True)]
    for table, draws in zip(tables, several, strict=True):
        table.attrs |= draws.origin.attrs
    return tables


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
    attrs: dict[str, str] | None = None,
) -> Draws:
    """Return lazy draws of the state, made up to `chunk` at a time.

    `source(seed, count)` gives what makes them, and each draw's values of `inputs.parameters`.
    """
    count, chunk = whole_number(count, "count of draws", most=limits.DRAWS), whole_number(chunk, "chunk")
    entropy: Any = np.random.SeedSequence(None if seed is None else whole_number(seed, "seed", 0)).entropy
    sample, unknowns = source(entropy, count)
    origin = Generation(inputs, entropy, unknowns, scratch, gamma, min(chains, count), attrs or {})
    space = inputs.prior.space
    return Draws(first_stage(sample, space.size, chunk, origin), space, origin, Population(inputs.prior))
