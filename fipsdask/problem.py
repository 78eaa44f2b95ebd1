"""Problem: the inputs of an inversion, in memory or in a store."""

from typing import Any

from fipsdask.draws.draws import Draws
from fipsdask.draws.prior import prior_draws
from fipsdask.model import notebook
from fipsdask.model.covariances.bounded import correlated_pieces
from fipsdask.model.covariances.covariance import Covariance
from fipsdask.model.covariances.moments import Chains
from fipsdask.model.inputs import Inputs
from fipsdask.model.labels import counted
from fipsdask.model.operators.operator import Operator
from fipsdask.model.vector import Vector
from fipsdask.store.manifest import Location
from fipsdask.store.problem import append_batch, load_problem, save_problem
lazy from fipsdask.inference.prior_chains import PriorChains


class Problem(Inputs):
    r"""The inputs of an inversion, checked and aligned by their labels.

    The observations y depend on the state x through the forward operator H, an offset c and an error e:

    .. math:: y = Hx + c + e, \qquad x \sim N(x_0, B), \qquad e \sim N(0, R)

    Parameters
    ----------
    prior : Vector
        The prior mean x₀. Its labels, in their order, are those of the state.
    prior_cov : covariance model, or mapping
        The prior covariance B, such as ``Independent().with_std(2.0)``, or a mapping with a model for each block.
        A block may also be `Flat`, `Lognormal` or `Bounded`.
    obs : Vector
        The observations y. Those that are NaN are left out, and listed in `left_out`.
    obs_cov : covariance model, or mapping
        The covariance R of the observations' errors, or a mapping with a model for each block. `StudentT` gives them
        heavy tails.
    forward : Operator or Nonlinear
        H, with the labels of the observations for its rows and those of the state for its columns. It is checked for
        NaN and infinity when it is read. A `Nonlinear` model f(x) takes the place of Hx.
    offset : float, array, Series, DataArray or Vector, optional
        The known part c of the observations, such as a background, in any form that `Vector` takes.
    state_units, obs_units : str or mapping, optional
        A text such as "ppb", or a mapping with one for some blocks. They are stored with the problem and label its
        figures and tables. They convert nothing.

    Attributes
    ----------
    prior, prior_cov, obs, obs_cov, forward, offset
        The inputs after they were aligned, without the observations that are left out. Each covariance is a
        `Covariance`. All are copies, except for the data of H.

    Notes
    -----
    Except in the observation method, each group of correlated observations is whitened in one task. That takes linear
    time for an `Exponential` along one level or for a `Constant`, with any stds and any `Independent` part added. Any
    other group is factored as a dense matrix, so limit its size with ``within=``.

    Examples
    --------
    >>> state = fd.Space({"flux": pd.Index(["north", "south"], name="region")})
    >>> sites = fd.Space({"ch4": pd.Index(["hill", "coast", "town"], name="site")})
    >>> problem = fd.Problem(
    ...     prior=fd.Vector([10.0, 10.0], state),
    ...     prior_cov=fd.Independent().with_std(2.0),
    ...     obs=fd.Vector([12.0, np.nan, 22.0], sites),
    ...     obs_cov=fd.Independent().with_std(1.0),
    ...     forward=fd.Operator(np.array([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]), sites, state),
    ... )
    >>> fd.solve(problem).mean.values.round(2)
    array([11.66, 10.28])
    """

    def _prior_chains(self, prior: Vector, covariance: Covariance) -> dict[slice, Chains]:
        return {
            piece: PriorChains(Vector(prior.values[piece], covariance.pieces[piece]), model)
            for piece, model in correlated_pieces(covariance)
        }

    def draws(
        self,
        count: int,
        seed: int | None = None,
        chunk: int | None = None,
        workdir: Location | None = None,
    ) -> Draws:
        """Return lazy draws of the state and the Unknowns from their priors.

        They show what the model expects before it has seen any data. A flat prior and an indefinite covariance are
        refused.

        Parameters
        ----------
        count : int
            How many draws to make.
        seed : int, optional
            A seed, which makes them repeatable.
        chunk : int, optional
            How many draws one task makes. It does not change them.
        workdir : path, optional
            Where scratch files go, as for `solve`.

        Returns
        -------
        Draws

        Examples
        --------
        >>> problem.draws(1000, seed=1).quantile([0.16, 0.84]).round().to_numpy()
        array([[ 8., 12.],
               [ 8., 12.]])
        """
        return prior_draws(self, count, seed, chunk, workdir)

    def to_zarr(self, path: Location, overwrite: bool = False) -> None:
        """Write the problem to a store, which `open_problem` and a run file's `problem` read.

        H is streamed, so it need not fit in memory.

        Parameters
        ----------
        path : path or str
            A folder, or "s3://bucket/path".
        overwrite : bool, default False
            Whether to replace a store that exists. That happens in one step, so a failed write leaves the old one
            whole.

        Examples
        --------
        >>> problem.to_zarr("problem.zarr")
        """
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
    """Open a stored problem. H is read, and its checksums verified, only when it is used.

    Parameters
    ----------
    path : path or str
        A store that `Problem.to_zarr` wrote, as a folder or as "s3://bucket/path".

    Returns
    -------
    Problem

    Examples
    --------
    >>> fd.examples.two_regions().to_zarr("problem.zarr")
    >>> fd.open_problem("problem.zarr")
    Problem(state=Space(flux: 2 by region), obs=Space(ch4: 3 by site))
    """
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
    """Add observations to a stored problem, and perhaps elements to its state, in one step.

    The result is the problem that one model of all the errors gives: where the new and the stored observations have
    the same correlation, with any stds, it holds between them too. Posteriors that were saved before stay valid.

    Parameters
    ----------
    path : path or str
        The problem's store.
    obs, obs_cov, forward, offset
        The new observations, as a `Problem` takes them. A label that the store already has is an error.
    prior : Vector, optional
        The prior of the whole state, in place of the stored one. It may have more elements, such as a new step,
        which the stored observations do not see. The columns of `forward` are its labels.
    prior_cov : covariance model or mapping, optional
        The prior covariance of the whole state, in place of the stored one. That one serves a longer state too,
        unless it has a std for each element.

    Examples
    --------
    >>> problem = fd.examples.two_regions()
    >>> problem.to_zarr("problem.zarr")
    >>> new = fd.Space({"ch4": pd.Index(["moor"], name="site")})
    >>> H = fd.Operator(np.array([[0.5, 0.5]]), new, problem.prior.space)
    >>> fd.append("problem.zarr", fd.Vector(11.0, new), fd.Independent().with_std(1.0), H)
    >>> fd.open_problem("problem.zarr").shape
    (4, 2)
    """

    def batch(old: Inputs) -> Inputs:
        spread = old.given.prior_cov if prior_cov is None else prior_cov
        return Inputs(old.prior if prior is None else prior, spread, obs, obs_cov, forward, offset)

    append_batch(path, batch)
