"""New observations y = Hx + c + e for each draw: at rows that are given, generated or bootstrapped."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd

from fipsdask import limits
from fipsdask.draws.chunks import Generation, Sample, Step, fingerprint, next_stage, whole_number
from fipsdask.draws.deviates import deviates, for_each_draw, require_semidefinite
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Positions, as_run
from fipsdask.linalg.covariances import composites, varying
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.linalg.student import stretches
from fipsdask.model.covariances.blockwise import Subset, as_model, check_errors
from fipsdask.model.covariances.covariance import Covariance, Role
from fipsdask.model.operators.matrices import Matrix
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.model.unknown import Parameters
from fipsdask.model.vector import per_label, require
from fipsdask.runtime.scratch import Scratch

ARGUMENTS = ("forward", "obs_cov", "offset")


@dataclass(frozen=True, eq=False)
class PredictedRows:
    """What is observed of a state."""

    space: Space
    forward: Matrix
    offset: Floats
    error: CovarianceMatrix | None  # R / gamma, or None for no noise
    columns: Positions  # the elements of the draws that `forward` takes
    df: Floats | None = None  # of the errors, if any is Student-t

    @property
    def parameters(self) -> Parameters:
        return Parameters([] if self.error is None else varying.keys_of(self.error))

    def sampler(self, parameters: Parameters, purpose: str, scratch: Scratch | None) -> Sample | None:
        """Return what draws the errors, if they have any."""
        if self.error is None:
            return None
        gaussian = deviates(self.error, parameters, purpose, scratch)
        return gaussian if self.df is None else partial(_with_tails, gaussian, self.df, purpose)

    def modeled(self, states: Floats) -> Floats:
        out = self.forward.times(states[self.columns])
        out += self.offset[:, None]
        return out


@dataclass(frozen=True, eq=False)
class RowMaker:
    """Makes PredictedRows on the elements `state` from the arguments of `predict`."""

    state: Space
    gamma: float
    noise: bool
    needs_offset: bool

    def observed(self, origin: Generation, obs_cov: Any, offset: Any) -> PredictedRows:
        inputs = origin.inputs
        space, columns = inputs.obs.space, inputs.prior.space.locate(self.state, "the state", "the draws")
        whole, used = inputs.given.obs.space, ~np.isnan(inputs.given.obs.values)
        # What replaces the problem's own is given as that was: with the rows that are left out.
        offset = inputs.offset if offset is None else per_label(offset, whole, "the offset", "the observations")[used]
        if obs_cov is not None and not used.all():
            obs_cov = Subset(as_model(obs_cov, "obs_cov"), whole, used)
        error, df = self._error(inputs.obs_cov if obs_cov is None else obs_cov, space)
        return PredictedRows(space, inputs.forward.matrix, self._offset(offset, space), error, as_run(columns), df)

    def new(self, forward: Any = None, obs_cov: Any = None, offset: Any = None) -> PredictedRows:
        if not isinstance(forward, Operator):
            raise TypeError(f"forward must be an Operator or a function that makes one, not {type(forward).__name__}.")
        space, everything = forward.rows, slice(0, self.state.size)
        matrix = forward.on(space, self.state, "the forward operator", "", "the draws")
        values, (error, df) = self._offset(offset, space), self._error(obs_cov, space)
        return PredictedRows(space, matrix, values, error, everything, df)

    def _offset(self, offset: Any, space: Space) -> Floats:
        if offset is None and self.needs_offset:
            raise InputError("The problem has an offset, so new rows need one too. Pass offset=, which may be 0.")
        values = per_label(0.0 if offset is None else offset, space, "the offset", "the predicted rows")
        require(np.isfinite(values), values, space, "the offset", "finite")
        return values

    def _error(self, obs_cov: Any, space: Space) -> tuple[CovarianceMatrix | None, Floats | None]:
        if not self.noise:
            return None, None
        if obs_cov is None:
            raise InputError("New rows need their errors. Pass obs_cov=, or noise=False to predict without them.")
        check_errors(model := as_model(obs_cov, "obs_cov"), space)
        error = model.structure(space, Role("the observation error", "the predicted rows"))
        require_semidefinite(error, "The observation error (obs_cov)")
        return composites.scaled(error, np.full(space.size, self.gamma**-0.5)), Covariance(error, space, model).df


def predict(
    data: da.Array,
    maker: RowMaker,
    origin: Generation,
    given: Mapping[str, Any],
    bootstrap: int | bool,
    replicate: int,
) -> tuple[da.Array, Space]:
    """Return predictions from the states in `data`, and their labels. `given` holds the ARGUMENTS."""
    forward, purpose = given["forward"], f"prediction {whole_number(replicate, 'replicate', 0)}"
    source = partial(_generated_rows, maker, given) if callable(forward) else None
    if source is not None:
        rows = source(np.random.default_rng(0))  # a sample, to learn the labels from
    else:
        rows = maker.observed(origin, given["obs_cov"], given["offset"]) if forward is None else maker.new(**given)
    if forward is not None:
        purpose += f" at {fingerprint(rows.space, maker.state, rows.offset)}"
    step: Step
    space, parameters = rows.space, rows.parameters
    if bootstrap is not False:
        if source is not None or not space.size:
            raise InputError("A bootstrap resamples fixed rows, so it takes neither a function nor an empty operator.")
        most = limits.BOOTSTRAPPED_ROWS
        count = space.size if bootstrap is True else whole_number(bootstrap, "count of bootstrapped rows", most=most)
        space = Space({"bootstrap": pd.RangeIndex(count, name="row")})
        step = partial(_bootstrapped, rows, count, f"{purpose}, {count} resampled")
    elif source is not None:
        step = partial(_generated, source, space, parameters, purpose)
    else:
        step = partial(_fixed, replace(rows, error=None), rows.sampler(parameters, purpose, origin.scratch))
    height = rows.space.size if rows.error is None else max(rows.error.panel_height, rows.error.root_width)
    # Rows that merely share their labels need noise of their own. Only a task may read them, since the call is lazy.
    is_random = maker.noise or bootstrap is not False or source is not None
    salt = rows.forward.checksum if forward is not None and is_random else None
    return next_stage("predict", step, data, space.size, origin, parameters, height, salt), space


def _with_tails(gaussian: Sample, df: Floats, purpose: str, noise: RandomStreams) -> Floats:
    return gaussian(noise) * np.column_stack([stretches(df, rng) for rng in noise.generators(f"{purpose}, tails")])


def _fixed(rows: PredictedRows, errors: Sample | None, states: Floats, noise: RandomStreams) -> Floats:
    out = rows.modeled(states)
    if errors is not None:
        out += errors(noise)
    return out


def _bootstrapped(rows: PredictedRows, count: int, purpose: str, states: Floats, noise: RandomStreams) -> Floats:
    picked = np.column_stack([rng.integers(rows.space.size, size=count) for rng in noise.generators(purpose)])
    out = np.take_along_axis(rows.modeled(states), picked, axis=0)
    if rows.error is not None:
        normals = noise.normal(purpose, count)
        if rows.df is not None:
            each = zip(picked.T, noise.generators(f"{purpose}, tails"), strict=True)
            normals *= np.column_stack([stretches(rows.df[own], rng) for own, rng in each])
        for draws, error in for_each_draw(rows.error, rows.parameters, noise):
            variances = error.diagonal()[picked[:, draws]]
            std = np.sqrt(variances)
            out[:, draws] += std * normals[:, draws]
    return out


def _generated_rows(maker: RowMaker, given: Mapping[str, Any], rng: np.random.Generator) -> PredictedRows:
    made = given["forward"](rng)
    made = made if isinstance(made, Mapping) else {"forward": made}
    if others := set(made) - set(ARGUMENTS):
        raise InputError(f"The function that makes rows returned {sorted(others)}. It may return only {ARGUMENTS}.")
    return maker.new(**{**given, **made})


def _generated(
    source: Callable[[np.random.Generator], PredictedRows],
    space: Space,
    parameters: Parameters,
    purpose: str,
    states: Floats,
    noise: RandomStreams,
) -> Floats:
    out = np.empty((space.size, noise.count))
    for k, rng in enumerate(noise.generators(purpose)):
        rows = source(rng)
        order = space.order_in(rows.space, "the first rows that the function made", "later ones")
        if others := set(rows.parameters) - set(parameters):
            raise InputError(f"The function must use the same Unknowns each time, but {others.pop()} is new.")
        own = RandomStreams(int(rng.integers(2**63)), slice(0, 1), noise.unknowns[k : k + 1])
        errors = rows.sampler(parameters, purpose, None)
        out[:, k] = _fixed(rows, errors, states[:, k : k + 1], own)[slice(None) if order is None else order, 0]
    return out
