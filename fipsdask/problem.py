"""Problem: the inputs of an inversion, in memory or in a store."""

from fipsdask.model.inputs import Inputs
from fipsdask.model.labels import counted
from fipsdask.store.manifest import Location
from fipsdask.store.problem import load_problem, save_problem


class Problem(Inputs):
    """The model obs = forward @ x + offset + e, with x ~ N(prior, prior_cov) and e ~ N(0, obs_cov).

    Inputs meet by label. Observations that are NaN are left out, and listed in `left_out`.
    """

    def to_zarr(self, path: Location, overwrite: bool = False) -> None:
        """Write the problem, streaming H. An existing store is replaced only with `overwrite`, and atomically."""
        save_problem(self, path, overwrite)

    def __repr__(self) -> str:
        missing = len(self.given.obs) - len(self.obs)
        left_out = f", {counted(missing, 'observation')} left out as NaN" if missing else ""
        return f"Problem(state={self.prior.space}, obs={self.obs.space}{left_out})"


def open_problem(path: Location) -> Problem:
    """Open a stored problem. H is read, and its checksums verified, only when it is used."""
    return Problem(**load_problem(path))
