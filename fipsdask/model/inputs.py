"""The inputs of an inversion, checked and brought into one order."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from fipsdask.errors import InputError, NotPositiveError
from fipsdask.linalg.arrays import Floats, Ints, inverse_order
from fipsdask.linalg.covariances import composites, varying
from fipsdask.linalg.covariances.explicit import Explicit
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.model.covariances.blockwise import Subset, as_model, check_errors
from fipsdask.model.covariances.bounded import check_bounded
from fipsdask.model.covariances.covariance import LARGEST_STD, Covariance, CovarianceModel, Role
from fipsdask.model.covariances.moments import Chains
from fipsdask.model.covariances.student import errors_like
from fipsdask.model.names import suggestion
from fipsdask.model.operators.arranged import arrange
from fipsdask.model.operators.operator import Operator, naming_entries
from fipsdask.model.row_pass import RowPass
from fipsdask.model.space import Space
from fipsdask.model.unknown import Parameters
from fipsdask.model.vector import Vector, per_label, require

LARGEST_LOG_STD = 10  # a factor of 22,000: more is a std of x that was taken for one of log x


@dataclass(frozen=True)
class Given:
    """The inputs as the user gave them, before any observation is left out: what a store holds."""

    prior_cov: CovarianceModel
    obs: Vector
    obs_cov: CovarianceModel
    offset: Floats | None
    kept: Ints | None  # the observations that are used, if not all

    def spread(self, values: np.ndarray, fill: float = -1) -> np.ndarray:
        """Return values of the observations that are used, with `fill` for each of the others."""
        out = np.full(len(self.obs), fill, values.dtype)
        out[slice(None) if self.kept is None else self.kept] = values
        return out


@dataclass(frozen=True, eq=False, repr=False)
class Aligned:
    """The model y = Hx + c + e, with x ~ N(prior, prior_cov) and e ~ N(0, obs_cov).

    Every member follows the order of the prior and of the observations, without those that are NaN.
    """

    prior: Vector
    prior_cov: Covariance
    obs: Vector
    obs_cov: Covariance
    forward: Operator
    offset: Vector | None
    parameters: Parameters
    _like: RowPass | None = None  # one of the same H and y, whose order is to be kept

    @property
    def shape(self) -> tuple[int, int]:
        """The counts of the observations that are used, and of the state's elements.

        Examples
        --------
        >>> problem.shape
        (2, 2)
        """
        return self.forward.shape

    def at(self, numbers: Floats) -> Aligned:
        """Return the model with a value for each of `parameters`."""
        values = self.parameters.values(numbers)
        spread = Covariance(varying.at(self.prior_cov.matrix, values), self.prior.space, self.prior_cov.model)
        noise = errors_like(self.obs_cov, varying.at(self.obs_cov.matrix, values), self.obs.space)
        return Aligned(self.prior, spread, self.obs, noise, self.forward, self.offset, Parameters([]), self.row_pass)

    def on_rows(self, rows: Ints, row_pass: RowPass) -> Aligned:
        """Return the model of some rows, ascending, with their H from a pass over all. It keeps each Unknown."""
        space = self.obs.space.where(np.bincount(rows, minlength=len(self.obs)) > 0)
        obs, noise = (
            Vector(row_pass.values[rows], space),
            errors_like(self.obs_cov, composites.submatrix(self.obs_cov.matrix, rows), space, rows),
        )
        forward = Operator(arrange(row_pass.matrix, inverse_order(row_pass.order)[rows]), space, self.prior.space)
        return Aligned(self.prior, self.prior_cov, obs, noise, forward, None, self.parameters)

    @cached_property
    def row_pass(self) -> RowPass:
        """The order and the blocks in which H is read."""
        if self._like is not None:
            return self._like.with_noise(self.obs_cov.matrix)
        values = self.obs.values if self.offset is None else self.obs.values - self.offset.values
        return RowPass.over(self.forward.matrix, values, self.obs_cov.matrix)

    @property
    def improper(self) -> list[str]:
        """The names of the blocks and the Unknowns whose prior is Flat()."""
        unknowns = [name for name, unknown in self.parameters.unknowns.items() if unknown.is_flat]
        return [*self.prior_cov.blocks_of("flat", self.prior.space), *unknowns]

    @cached_property
    def indefinite(self) -> list[str]:
        """The names of the explicit covariances that are not positive semidefinite."""
        named = {"prior covariance (prior_cov)": self.prior_cov, "observation error (obs_cov)": self.obs_cov}
        return [name for name, covariance in named.items() if is_indefinite(covariance.matrix)]

    @contextmanager
    def naming_faults(self) -> Iterator[None]:
        """Give labels to the faults that tasks, which see only positions, find in H and R."""
        try:
            with naming_entries("The forward operator", self.obs.space, self.prior.space):
                yield
        except NotPositiveError as error:
            raise InputError(
                f"The observation error is singular: the error of {self.obs.space.quote([error.position])} follows "
                "from those of other observations.\nAdd an independent part: obs_cov + Independent().with_std(s)."
            ) from None


class Inputs(Aligned):
    """The model as a user gives it, which this checks and aligns by label."""

    def __init__(
        self,
        prior: Vector,
        prior_cov: Any,
        obs: Vector,
        obs_cov: Any,
        forward: Operator,
        offset: Any = None,
        *,
        state_units: str | Mapping[str, str] | None = None,
        obs_units: str | Mapping[str, str] | None = None,
    ) -> None:
        for name, value, kind in (
            ("prior", prior, Vector),
            ("obs", obs, Vector),
            ("forward", forward, Operator),
        ):
            if not isinstance(value, kind):
                raise TypeError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}.")
        self.state_units = units_by_block(state_units, prior.space, "state_units")
        self.obs_units = units_by_block(obs_units, obs.space, "obs_units")
        if not len(prior):
            raise InputError("The prior has no elements, so there is nothing to estimate.")
        require(np.isfinite(prior.values), prior.values, prior.space, "the prior", "finite")
        require(~np.isinf(obs.values), obs.values, obs.space, "each observation", "finite or NaN")
        used = ~np.isnan(obs.values)
        kept = None if used.all() else np.flatnonzero(used)
        matrix = forward.on(obs.space, prior.space, "the forward operator", "the observations", "the prior")
        if offset is not None:
            offset = per_label(offset, obs.space, "the offset", "the observation vector")
            require(np.isfinite(offset) | ~used, offset, obs.space, "the offset", "finite")
        given = Given(as_model(prior_cov, "prior_cov"), obs, as_model(obs_cov, "obs_cov"), offset, kept)
        spread = given.prior_cov.structure(prior.space, Role("the prior covariance", "the prior"))
        errors = given.obs_cov
        if kept is not None:
            errors, obs = Subset(errors, obs.space, used), Vector(obs.values[kept], obs.space.where(used))
            offset = None if offset is None else offset[kept]
        noise = errors.structure(obs.space, Role("the observation error", "the observation vector"))
        check_errors(given.obs_cov, obs.space)
        parameters = Parameters([*varying.keys_of(spread), *varying.keys_of(noise)])
        if shared := set(parameters.unknowns) & set(prior.space.blocks):
            raise InputError(f"{shared.pop()!r} names both a block and an Unknown. Give each its own name.")
        std, least = np.sqrt(np.abs(noise.diagonal())), 1 / LARGEST_STD  # below it, weights overflow
        require(~(std < least), std, obs.space, "the std of the observation error", f"above zero ({least:g} or more)")

        self.given, prior_cov = given, Covariance(spread, prior.space, given.prior_cov, prior.values)
        _check_lognormal(prior, prior_cov)
        check_bounded(prior, prior_cov)
        prior_cov.chains = self._prior_chains(prior, prior_cov)
        if prior_cov.df is not None:
            raise InputError("A prior cannot be StudentT: only observation errors can. Give it as obs_cov.")
        forward = Operator(arrange(matrix, kept), obs.space, prior.space)
        offset = None if offset is None else Vector(offset, obs.space)
        super().__init__(prior, prior_cov, obs, Covariance(noise, obs.space, errors), forward, offset, parameters)

    def _prior_chains(self, prior: Vector, covariance: Covariance) -> dict[slice, Chains]:
        """Chains belong to a higher layer, so only a Problem has them."""
        return {}

    @property
    def prior_mean(self) -> Vector:
        """The mean of the prior. It is `prior` itself, except in a Bounded block, where the bounds move it.

        Examples
        --------
        >>> problem.prior_mean.values
        array([10., 10.])
        """
        return self.prior_cov.mean_about(self.prior)

    @property
    def left_out(self) -> Space:
        """The Space of the observations that are NaN, and so are not used.

        Their stds, offsets and rows of H may be NaN too. If no observation is left, the posterior is the prior.

        Examples
        --------
        >>> problem.left_out["ch4"].tolist()
        ['coast']
        """
        return self.given.obs.space.where(np.isnan(self.given.obs.values))

    def with_obs(self, values: Floats) -> Self:
        """Return the same model with other values of the observations that are used."""
        obs = Vector(values, self.obs.space)
        return type(self)(self.prior, self.given.prior_cov, obs, self.obs_cov, self.forward, self.offset, **self.units)

    @property
    def units(self) -> dict[str, Any]:
        """The arguments that give another problem the same units."""
        return {"state_units": self.state_units, "obs_units": self.obs_units}


def units_by_block(given: str | Mapping[str, str] | None, space: Space, key: str) -> dict[str, str]:
    """Return the units of the blocks that have any, from those of all blocks or of some."""
    found = given if isinstance(given, Mapping) else dict.fromkeys(space.blocks, given or "")
    for block, own in found.items():
        if block not in space.blocks:
            raise InputError(f"There is no block {block!r}, which {key} names. {suggestion(block, space.blocks)}")
        if not isinstance(own, str):
            raise TypeError(f'{key} must be text such as "ppb", or a mapping from blocks to text, not {own!r}.')
    return {block: own for block, own in found.items() if own}


def _check_lognormal(prior: Vector, covariance: Covariance) -> None:
    if not len(own := covariance.lognormal):
        return
    is_fine = (prior.values > 0) | ~np.isin(np.arange(len(prior)), own)
    require(is_fine, prior.values, prior.space, "the prior of a Lognormal block, which is the mean of x,", "above zero")
    logs = composites.submatrix(covariance.matrix, own)
    if improper := [key.name for key in varying.keys_of(logs) if key.unknown.is_flat]:
        raise InputError(
            f"The Unknown {improper[0]!r} is Flat() within a Lognormal, so the posterior would not integrate. "
            "Give it a proper prior, such as scipy.stats.halfnorm(scale=1)."
        )
    if not varying.keys_of(logs):
        stds = np.zeros(len(prior))
        stds[own] = np.sqrt(np.abs(logs.diagonal()))
        require(
            stds <= LARGEST_LOG_STD, stds, prior.space, "the std of log x in a Lognormal", f"at most {LARGEST_LOG_STD}"
        )


def is_indefinite(structure: CovarianceMatrix) -> bool:
    return any(isinstance(part, Explicit) and not part.is_semidefinite for part in composites.walk(structure))
