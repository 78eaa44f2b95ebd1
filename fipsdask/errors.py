"""The errors that users can act on. The command line shows these without a traceback."""


class FipsdaskError(Exception):
    """Base of every error whose message says what to change."""


class InputError(FipsdaskError, ValueError):
    """An input is malformed, or does not fit the others."""


class StoreError(FipsdaskError, ValueError):
    """A store is missing, damaged or of an unknown format."""


class StoreExistsError(FipsdaskError, FileExistsError):
    """Writing would replace something that exists."""


class BusyError(FipsdaskError):
    """Another run is using the same output."""


class PlanError(FipsdaskError, ValueError):
    """The problem does not fit the cluster."""


class ClusterError(FipsdaskError):
    """The cluster cannot be reached, gives no workers, or has one that is unfit."""


class SolveError(FipsdaskError, ArithmeticError):
    """The arithmetic cannot give a trustworthy answer."""


class NotGaussianError(FipsdaskError, TypeError):
    """A member that only a Gaussian posterior has was asked of another."""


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
