"""Problem: the inputs of an inversion, in memory or in a store."""

from typing import Any

from fipsdask.draws.draws import Draws
from fipsdask.draws.prior import prior_draws
from fipsdask.model import notebook
from fipsdask.model.covariances.bounded import correlated_blocks
from fipsdask.model.covariances.covariance import Covariance
from fipsdask.model.covariances.cut import Chains
from fipsdask.model.inputs import Inputs
from fipsdask.model.labels import counted
from fipsdask.model.operators.operator import Operator
from fipsdask.model.vector import Vector
from fipsdask.store.manifest import Location
from fipsdask.store.problem import append_batch, load_problem, save_problem
lazy from fipsdask.inference.prior_chains import PriorChains


class Problem(Inputs):
    """The model obs = forward @ x + offset + e, with x ~ N(prior, prior_cov) and e ~ N(0, obs_cov).

    Inputs meet by label. Observations that are NaN are left out, and listed in `left_out`.
    `state_units` and `obs_units` are each a text such as "ppb", or a mapping with one for some blocks. They are
    stored with the problem and label its figures and tables. They convert nothing.
    """

    def _prior_chains(self, prior: Vector, covariance: Covariance) -> dict[str, Chains]:
        return {
            block: PriorChains(Vector(prior.values[prior.space.slices[block]], prior.space.only(block)), model)
            for block, model in correlated_blocks(covariance)
        }

    def draws(
        self,
        count: int,
        seed: int | None = None,
        chunk: int | None = None,
        workdir: Location | None = None,
    ) -> Draws:
        """Return lazy draws of the state and the Unknowns from their priors, which must all be proper.

        They are made `chunk` to a task. Scratch files go under `workdir`, as those of `solve` do.
        """
        return prior_draws(self, count, seed, chunk, workdir)

    def to_zarr(self, path: Location, overwrite: bool = False) -> None:
        """Write the problem, streaming H. An existing store is replaced only with `overwrite`, and atomically."""
        save_problem(self, path, overwrite)

    def _repr_html_(self) -> str:
        facts = {"left out as NaN": f"{len(self.given.obs) - len(self.obs):,}"}
        facts["Unknowns"] = ", ".join(self.parameters.unknowns) or "none"
        return notebook.sizes("Problem", {"state": self.prior.space.blocks, "obs": self.obs.space.blocks}, facts)

    def __repr__(self) -> str:
        missing = len(self.given.obs) - len(self.obs)
        left_out = f", {counted(missing, 'observation')} left out as NaN" if missing else ""
        return f"Problem(state={self.prior.space}, obs={self.obs.space}{left_out})"


def open_problem(path: Location) -> Problem:
    """Open a stored problem. H is read, and its checksums verified, only when it is used."""
    return Problem(**load_problem(path))


def append(
    path: Location,
    obs: Vector,
    obs_cov: Any,
    forward: Operator,
    offset: Any = None,
    *,
    prior: Vector | None = None,
    prior_cov: Any = None,
) -> None:
    """Add observations to a stored problem, and perhaps elements to its state, atomically.

    The result is the problem that one model of all the errors gives: where the new and the stored observations have
    the same correlation, with any stds, it holds between them too. Posteriors that were saved before stay valid.

    Parameters
    ----------
    path : str or Path
        The problem's store.
    obs, obs_cov, forward, offset
        The new observations, as a Problem takes them. A label that the store already has is an error.
    prior : Vector, optional
        The prior of the whole state, in place of the stored one. It may have more elements, such as a new step,
        which the stored observations do not see. The columns of `forward` are its labels.
    prior_cov : optional
        The prior covariance of the whole state, in place of the stored one. That one serves a longer state too,
        unless it has a std for each element.
    """

    def batch(old: Inputs) -> Inputs:
        spread = old.given.prior_cov if prior_cov is None else prior_cov
        return Inputs(old.prior if prior is None else prior, spread, obs, obs_cov, forward, offset)

    append_batch(path, batch)
