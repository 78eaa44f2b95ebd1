"""The sections that ask for results beside the totals: aggregates, derived quantities, draws and checks."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fipsdask import limits
from fipsdask.study.settings.values import (
    Count,
    Frequency,
    Hours,
    Names,
    OneFile,
    Operand,
    Operands,
    Probability,
    Section,
    Seed,
    Selection,
    Some,
    Terms,
    Word,
    at_most,
)

# Each operation of a derived quantity, and the other keys that it takes.
OPERATIONS = {
    "sum": ["over"],
    "difference": [],
    "ratio": [],
    "share": ["over"],
    "maximum": ["over"],
    "minimum": ["over"],
    "trend": ["along"],
    "exceedance": ["above", "below"],
}


class Grouping(Section):
    """Groups of labels."""

    by: Names = []
    """The levels of the labels, or the columns of `table`, to group by."""
    frequency: Frequency | None = None
    """Groups the level of times into periods. It is a length of time such as `"7D"` or `"1 month"`, or one of pandas'
    calendars such as `"ME"` or `"W-SUN"`."""
    table: OneFile | None = None
    """A CSV file with a row for each label, whose other columns hold groups or weights."""


class Aggregate(Grouping):
    """A table of sums or means of the state's elements, which a run writes to `NAME.csv`.

    Without `by` or `frequency`, it has one row for each block.

    Examples
    --------
    >>> weekly = fd.study.Aggregate(blocks=["farms", "waste"], frequency="7D", statistic="mean")
    """

    statistic: Word[Literal["sum", "mean"]] = "sum"
    """Whether the elements of a group are summed or averaged."""
    blocks: Some[str] | None = None
    """The blocks of the state to take. By default it takes all that have the levels."""
    weights: str | None = None
    """The column of `table` that holds the weights. By default they are equal."""
    factor: float = 1.0
    """A number that multiplies the result, to convert its units."""
    units: str | None = None
    """The units that label the result. Without weights or a factor, the default is those of the state."""

    @model_validator(mode="after")
    def _weights_have_a_table(self) -> Self:
        if self.weights is not None and self.table is None:
            raise ValueError(f'takes its weights from a column {self.weights!r}, so it needs table = "FILE.csv"')
        return self


class Derived(Section):
    """A quantity that is computed in every draw and summarized last, in `NAME.csv`.

    Give exactly one of the operations, which are the keys from `sum` to `exceedance`. A quantity is the name of an
    aggregate, a table of totals, an Unknown or another derived quantity. To take some of its rows, give their labels,
    as in `{ of = "weekly", region = "Cities" }`.
    """

    sum: Terms | None = None
    """Adds a list of quantities row by row. Given one quantity, it sums each group of its rows."""
    difference: Operands | None = None
    """`[A, B]` gives A - B."""
    ratio: Operands | None = None
    """`[A, B]` gives A / B."""
    share: Operand | None = None
    """Divides each row of a quantity by the sum of its group."""
    maximum: Operand | None = None
    """Takes the largest row in each group of a quantity."""
    minimum: Operand | None = None
    """Takes the smallest row in each group of a quantity."""
    trend: Operand | None = None
    """Takes the least-squares slope of a quantity along a level."""
    exceedance: Operand | None = None
    """Gives 1 if a quantity lies strictly within the thresholds `above` and `below`, and otherwise 0. Its mean is the
    probability of that."""
    over: Some[str] | None = None
    """For `sum`, `share`, `maximum` and `minimum`, the levels that vary within a group. `"block"` joins blocks that
    have the same levels. By default each block is one group."""
    along: str | None = None
    """For `trend`, a level of numbers or times. By default it is the level of times, along which a slope is per year of
    365.25 days."""
    above: float | None = None
    """For `exceedance`, the threshold that the quantity must lie above."""
    below: float | None = None
    """For `exceedance`, the threshold that the quantity must lie below."""
    factor: float = 1.0
    """A number that multiplies the result."""

    @property
    def operation(self) -> str:
        return next(name for name in OPERATIONS if name in self.model_fields_set)

    @property
    def operands(self) -> tuple[Selection, ...]:
        given = getattr(self, self.operation)
        return given if isinstance(given, tuple) else (given,)

    @model_validator(mode="after")
    def _is_one_operation(self) -> Self:
        if len(given := [name for name in OPERATIONS if name in self.model_fields_set]) != 1:
            raise ValueError(f"needs exactly one of the keys {', '.join(OPERATIONS)}, but has {given or 'none'}")
        if idle := sorted(self.model_fields_set - {self.operation, *OPERATIONS[self.operation], "factor"}):
            raise ValueError(f"has the key {idle[0]!r}, which {self.operation!r} does not take, so remove it")
        if self.sum is not None and len(self.sum) > 1 and self.over is not None:
            raise ValueError("adds several quantities row by row, so it takes no 'over'. Sum the result in another")
        if self.exceedance is not None and self.above is None and self.below is None:
            raise ValueError("needs a threshold, such as above = 0 or below = 2.5")
        if self.above is not None and self.below is not None and self.above >= self.below:
            raise ValueError(f"asks for values both above {self.above:g} and below {self.below:g}, so swap the two")
        return self


class DrawSettings(Section):
    """Draws from the posterior, which give the tables their quantiles."""

    count: Annotated[Count, at_most(limits.DRAWS)] = 1000
    """The number of draws."""
    seed: Seed = 0
    """The seed of the random numbers. One seed gives the same draws on any cluster, unless the posterior is sampled by
    chains."""
    quantiles: Annotated[Some[Probability], at_most(limits.QUANTILES)] = [0.025, 0.5, 0.975]
    """The quantiles to report, between 0 and 1."""


class Prediction(Section):
    """Predicts each observation that was used, from the draws."""

    noise: Some[bool] = [False, True]
    """`false` gives the `fitted_` columns, Hx + c. `true` gives the `predicted_` columns, which add the observations'
    error."""


class Checks(Section):
    """Compares statistics of the observations with those of simulated data sets, one for each draw.

    A tail probability near 0 or 1 means that the model does not reproduce that statistic.
    """

    statistics: Some[Word[Literal["mean", "std", "min", "max"]]] = ["mean", "std", "min", "max"]
    """The statistics to compare."""
    against: Some[Word[Literal["posterior", "prior"]]] = ["posterior"]
    """The distributions to simulate from. The prior must be proper."""


class CrossValidation(Grouping):
    """Scores each group of observations by how well the others predict it. It needs `by` or `frequency`."""

    @model_validator(mode="after")
    def _has_groups(self) -> Self:
        if not self.by and self.frequency is None:
            raise ValueError('needs groups to hold out, such as by = "site" or frequency = "MS"')
        return self


class Worth(Grouping):
    """Finds which observations constrain which total, and which new sites would help most."""

    by: Names = ["site"]
    """The levels of the observations, or the columns of `table`, whose groups are left out in turn."""
    tables: Some[str] | None = None
    """The totals and aggregates whose stds are wanted. By default they are those of at most 200 rows, or else all."""
    count: Count | None = None
    """How many of the sites without observations to choose, for the first of the `tables`. By default none is
    chosen."""
    hours: Hours | None = None
    """The hours of the day at which the new sites would be used. By default they are those of the observations. The key
    is needed if the sections of observations differ in their hours or means."""


class Resolution(Section):
    """Finds which totals the observations tell apart: their averaging kernels, correlations and DOFS."""

    tables: Some[str] | None = None
    """The totals and aggregates to describe. By default they are those of at most 200 rows, or else all."""


class Calibration(Section):
    """Draws truths from the prior, simulates their observations, solves, and counts how often intervals hold the truth.

    The prior must be proper. It tests the problem as stored, at a gamma of 1, and tests its Unknowns too.
    """

    aggregates: Some[str] | None = None
    """The aggregates whose intervals are tested, by default all."""
    runs: Annotated[Count, at_most(limits.RUNS)] = 100
    """The number of simulated problems."""
    levels: Annotated[Some[Annotated[Probability, Field(gt=0, lt=1)]], at_most(limits.QUANTILES)] = [0.8, 0.95]
    """The probabilities of the intervals."""
    seed: Seed = 0
    """The seed of the random numbers."""
