"""The errors that users can act on. The command line shows these without a traceback."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


class FipsdaskError(Exception):
    """The base of every error whose message says what to change.

    An argument of the wrong type raises a plain `TypeError` instead.

    Examples
    --------
    >>> try:
    ...     fd.Space({})
    ... except fd.FipsdaskError as error:
    ...     print(error)
    A Space needs at least one block.
    """


class InputError(FipsdaskError, ValueError):
    """An input is malformed, or does not fit the others. It is also a `ValueError`.

    Examples
    --------
    >>> fd.Vector([1.0, 2.0, 3.0], fd.Space({"flux": ["north", "south"]}))
    Traceback (most recent call last):
    fipsdask.errors.InputError: The vector has shape (3,), but its space has 2 labels. Give one value for each.
    """


class StoreError(FipsdaskError, ValueError):
    """A store is missing, damaged or of an unknown format, or cannot be created. It is also a `ValueError`.

    Examples
    --------
    >>> try:
    ...     problem = fd.open_problem("problem.zarr")
    ... except fd.StoreError:
    ...     print("There is no store yet.")
    There is no store yet.
    """


class StoreExistsError(FipsdaskError, FileExistsError):
    """Writing would replace something that exists. It is also a `FileExistsError`.

    Examples
    --------
    >>> problem = fd.examples.two_regions()
    >>> problem.to_zarr("problem.zarr")
    >>> try:
    ...     problem.to_zarr("problem.zarr")
    ... except fd.StoreExistsError:
    ...     print("Pass overwrite=True to replace it.")
    Pass overwrite=True to replace it.
    """


class BusyError(FipsdaskError):
    """Another run holds the output folder, or another writer holds a store on S3.

    Examples
    --------
    >>> study = fd.Study({"problem": fd.examples.two_regions(), "output": "result"})
    >>> try:
    ...     with fd.Run(study), fd.Run(study):
    ...         pass
    ... except fd.BusyError:
    ...     print("Try again later.")
    Try again later.
    """


class PlanError(FipsdaskError, ValueError):
    """The problem does not fit the cluster's memory or disk. It is also a `ValueError`.

    Examples
    --------
    >>> try:
    ...     fd.plan(fd.examples.towers(), workers=1, memory="10MB")
    ... except fd.PlanError:
    ...     print("It needs larger workers.")
    It needs larger workers.
    """


class ClusterError(FipsdaskError):
    """The cluster cannot be reached, gives no workers, or has one that is unfit.

    Examples
    --------
    The message names the worker and its fault. Here there is no cluster, and so nothing to report.

    >>> try:
    ...     posterior = fd.solve(fd.examples.two_regions())
    ... except fd.ClusterError as error:
    ...     print(error)
    """


class SolveError(FipsdaskError, ArithmeticError):
    """The arithmetic cannot give a trustworthy answer. It is also an `ArithmeticError`.

    Examples
    --------
    >>> try:
    ...     fd.solve(fd.examples.towers(), "iterative", max_iterations=1)
    ... except fd.SolveError:
    ...     print("One iteration is too few.")
    One iteration is too few.
    """


class NotGaussianError(FipsdaskError, TypeError):
    """A member that only a Gaussian posterior has was asked of another. It is also a `TypeError`.

    Examples
    --------
    >>> known = fd.examples.two_regions()
    >>> errors = fd.Independent().with_std(fd.Unknown("sigma", stats.lognorm(0.3)))
    >>> fd.solve(fd.Problem(known.prior, known.prior_cov, known.obs, errors, known.forward)).median
    Traceback (most recent call last):
    fipsdask.errors.NotGaussianError: Only a Gaussian posterior has a median in closed form, and this one is a mixture
    over its Unknowns. Use quantiles of draws.
    """


class WideFrontError(PlanError, SolveError):
    """The observations see more steps at once than suits the sequential method, which only reading H shows."""


class NotPositiveError(SolveError):
    """A factorization met a pivot that is not positive. Callers that know the labels reword it."""

    def __init__(self, position: int) -> None:
        super().__init__(position)
        self.position = position

    def __str__(self) -> str:
        return f"The matrix is not positive definite at row {self.position}."


class NotFiniteError(InputError):
    """An operator holds NaN or infinity. Callers that know the labels reword it."""

    def __init__(self, row: int, column: int, value: float) -> None:
        super().__init__(row, column, value)
        self.row, self.column, self.value = row, column, value

    def __str__(self) -> str:
        return f"The operator holds {self.value} at row {self.row}, column {self.column}."


@contextmanager
def prefixed(words: str) -> Iterator[None]:
    """Start the message of an InputError with some words, such as the name of its file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{words}{error}") from None


def within(section: str) -> AbstractContextManager[None]:
    """Say in which section of the run file a fault lies."""
    return prefixed(f"In [{section}]: ")
