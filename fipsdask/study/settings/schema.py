"""The keys of a run file, with their types and defaults."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self, cast

from pydantic import Field, ValidationInfo, field_validator, model_validator

from fipsdask import gases, limits
from fipsdask.linalg.convergence import Convergence
from fipsdask.readers.bucket import BucketFile
from fipsdask.study.settings.assembled import Imi, Matrices, Regression
from fipsdask.study.settings.background import Background
from fipsdask.study.settings.choosing import Filter, Validation
from fipsdask.study.settings.cluster import Cluster
from fipsdask.study.settings.fluxes import Sector, State, Totals
from fipsdask.study.settings.gases import FurtherGas, MoleFraction
from fipsdask.study.settings.measurements import Errors, Footprints, Observations
from fipsdask.study.settings.presentation import Figures, Units
from fipsdask.study.settings.scenarios import Scenario
from fipsdask.study.settings.values import (
    Count,
    FileName,
    Folder,
    Frequency,
    Names,
    OneFile,
    Operand,
    Operands,
    Positive,
    Probability,
    Section,
    Sections,
    Seed,
    Selection,
    Some,
    StorePlace,
    Terms,
    Word,
    at_most,
)
from fipsdask.units import Gas

FROM_FILES = ["species", "observations", "sectors", "background"]
CHOOSING = ["sites", "filters", "validation", "gases"]
ON_A_GRID = [*CHOOSING, "state", "totals", "molar_mass", "mole_fraction", "errors", "save_mole_fractions"]
# Each way of giving the problem, the keys that it needs, and those that it allows.
SOURCES: dict[str, tuple[list[str], list[str]]] = {
    "problem": ([], []),
    "footprints": (FROM_FILES, ON_A_GRID),
    "imi": ([], ["state", "totals"]),
    "matrices": ([], []),
    "regression": ([], []),
}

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
    """Groups of labels. `by` names levels or columns of `table`, and `frequency` bins the level of times."""

    by: Names = []
    frequency: Frequency | None = None
    table: OneFile | None = None


class Aggregate(Grouping):
    """A table of sums or means of the state's elements, as ``[aggregates.NAME]`` describes it.

    Parameters
    ----------
    by, frequency
        Levels of the state or columns of `table` to group by, and the length of the periods.
    table, weights
        A CSV file or a DataFrame with a row for each label, and its column of weights.
    statistic, blocks, factor
        "sum" or "mean", the blocks to take, and a factor on the result.
    units
        What to label the result with. Without weights or a factor, it has the state's.
    """

    statistic: Word[Literal["sum", "mean"]] = "sum"
    blocks: Some[str] | None = None
    weights: str | None = None
    factor: float = 1.0
    units: str | None = None

    @model_validator(mode="after")
    def _weights_have_a_table(self) -> Self:
        if self.weights is not None and self.table is None:
            raise ValueError(f'takes its weights from a column {self.weights!r}, so it needs table = "FILE.csv"')
        return self


class Derived(Section):
    """A function of each draw: one of the OPERATIONS, on aggregates, Unknowns or other derived quantities."""

    sum: Terms | None = None
    difference: Operands | None = None
    ratio: Operands | None = None
    share: Operand | None = None
    maximum: Operand | None = None
    minimum: Operand | None = None
    trend: Operand | None = None
    exceedance: Operand | None = None
    over: Some[str] | None = None
    along: str | None = None
    above: float | None = None
    below: float | None = None
    factor: float = 1.0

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
    count: Annotated[Count, at_most(limits.DRAWS)] = 1000
    seed: Seed = 0
    quantiles: Annotated[Some[Probability], at_most(limits.QUANTILES)] = [0.025, 0.5, 0.975]


class Prediction(Section):
    noise: Some[bool] = [False, True]


class Checks(Section):
    statistics: Some[Word[Literal["mean", "std", "min", "max"]]] = ["mean", "std", "min", "max"]
    against: Some[Word[Literal["posterior", "prior"]]] = ["posterior"]


class CrossValidation(Grouping):
    @model_validator(mode="after")
    def _has_groups(self) -> Self:
        if not self.by and self.frequency is None:
            raise ValueError('needs groups to hold out, such as by = "site" or frequency = "MS"')
        return self


class Worth(Grouping):
    """What observations are worth to the tables, as ``[worth]`` describes it.

    Parameters
    ----------
    by, frequency, table
        The groups of observations to leave out in turn. By default they are the sites.
    tables
        The totals or aggregates whose stds are wanted.
    count
        How many of the sites without observations to choose, for the first of the tables.
    hours
        The hours of the day at which those would be used. By default they are those of the observations.
    """

    by: Names = ["site"]
    tables: Some[str] | None = None
    count: Count | None = None
    hours: Annotated[list[Annotated[float, Field(ge=0, le=24)]], Field(min_length=2, max_length=2)] | None = None


class Resolution(Section):
    """Averaging kernels and correlations of some `tables`, and the DOFS by block, as ``[resolution]`` asks for them."""

    tables: Some[str] | None = None


class Calibration(Section):
    aggregates: Some[str] | None = None
    runs: Annotated[Count, at_most(limits.RUNS)] = 100
    levels: Annotated[Some[Annotated[Probability, Field(gt=0, lt=1)]], at_most(limits.QUANTILES)] = [0.8, 0.95]
    seed: Seed = 0


class Settings(Section):
    """All that a study describes."""

    output: Folder | None = None
    problem: StorePlace | None = None
    imi: Imi | None = None
    matrices: Matrices | None = None
    regression: Regression | None = None
    footprints: Sections[Footprints] = []
    observations: Sections[Observations] = []
    species: Annotated[str, Field(min_length=1)] | None = None
    molar_mass: Positive | None = None
    mole_fraction: MoleFraction | None = None
    state: State = State()
    sectors: dict[FileName, Sector] = {}
    background: Background | None = None
    errors: Errors = Errors()
    sites: Some[str] | None = None
    filters: dict[FileName, Filter] = {}
    validation: Validation | None = None
    gases: dict[FileName, FurtherGas] = {}
    save_mole_fractions: bool = True
    method: Word[str] = "auto"
    gamma: Positive = 1.0
    gamma_sweep: Annotated[Some[Positive], at_most(limits.GAMMAS)] | None = None
    tolerance: Annotated[float, Field(gt=0, lt=1)] = Convergence.tolerance
    max_iterations: Annotated[Count, at_most(limits.ITERATIONS)] = Convergence.max_iterations
    effective_size: Annotated[int, Field(ge=100), at_most(limits.EFFECTIVE_SIZE)] | None = None
    workdir: Folder | None = None
    totals: dict[FileName, Totals] = {}
    aggregates: dict[FileName, Aggregate] = {}
    derived: dict[FileName, Derived] = {}
    prediction: Prediction | None = None
    checks: Checks | None = None
    draws: Annotated[DrawSettings | None, Field(validate_default=True)] = None
    cross_validation: CrossValidation | None = None
    calibration: Calibration | None = None
    worth: Worth | None = None
    resolution: Resolution | None = None
    scenarios: dict[str, Scenario] = {}
    units: Units = Units()
    figures: Figures | None = None
    cluster: Cluster = Cluster()

    _text: str = ""
    _objects: dict[str, str] = {}  # what to call the files that objects were written to
    _is_further: bool = False
    _scenario: str | None = None

    @model_validator(mode="after")
    def _gives_one_problem(self, info: ValidationInfo) -> Self:
        self._text = (info.context or {}).get("text", "")
        if len(given := [name for name in SOURCES if getattr(self, name)]) != 1:
            raise ValueError(
                f"must give one problem, but has {' and '.join(given) or 'none'}. Give the key 'problem' for a "
                "store, or a section [[footprints]], [imi], [matrices] or [regression]"
            )
        needed, allowed = SOURCES[self.source]
        if lacking := [name for name in needed if not getattr(self, name)]:
            raise ValueError(f"has footprints, so it needs {lacking[0]!r} too. 'fipsdask init' writes an example")
        if idle := sorted(self.model_fields_set & {*FROM_FILES, *ON_A_GRID} - {*needed, *allowed}):
            raise ValueError(f"has {idle[0]!r}, which needs [[footprints]] and so does not go with {self.source!r}")
        if self.units != Units() and self.source in ("footprints", "imi"):
            raise ValueError("has [units], but its files state their own. For those of the maps, see [figures]")
        if self.imi is not None and (self.state.step or self.state.window):
            raise ValueError("has a 'step' or a 'window', but IMI's elements hold for the whole period")
        if self.imi is not None and (self.state.extent or self.state.crop):
            raise ValueError("has an 'extent' or a 'crop', but IMI's state vector sets the grid")
        if len({gases.key(name) for name in (self.species, *self.gases)}) <= len(self.gases):
            raise ValueError(f"names a gas twice among {[self.species, *self.gases]}. Give each once")
        further = (f"{block}_{gas}" for block in ("boundary", "offset") for gas in self.gases)
        if taken := {"boundary", "offset", *further} & set(self.sectors):
            raise ValueError(f"has a sector {taken.pop()!r}, which is the name of a block of the background")
        return self

    @property
    def source(self) -> str:
        """The key that gives the problem."""
        return next(name for name in SOURCES if getattr(self, name))

    @property
    def text(self) -> str:
        return self._text

    @property
    def scenario(self) -> str | None:
        """The name of the scenario that these settings describe, unless they are the main problem's."""
        return self._scenario

    def worded(self, text: str) -> str:
        """Return a message with the key of each object in place of the file that it was written to."""
        for path, name in self._objects.items():
            text = text.replace(path, name)
        return text

    @property
    def gas(self) -> Gas:
        return Gas("ch4" if self.imi else self.species, self.molar_mass)

    @property
    def obs_units(self) -> str:
        return self.mole_fraction or self.gas.usual_units

    @property
    def has_validation(self) -> bool:
        sections = [*self.observations, *(own for gas in self.gases.values() for own in gas.observations)]
        return self.validation is not None or any(own.validation for own in sections)

    def of_gas(self, name: str) -> Self:
        """Return these settings with a further gas in the place of the main one."""
        own = {key: value for key, value in self.gases[name] if key != "ratios"}
        found = self.model_copy(update={**own, "species": name, "gases": {}})
        found._is_further = True
        return found

    @property
    def is_further(self) -> bool:
        return self._is_further

    def section(self, title: str) -> str:
        """Return the title under which this gas has one of its sections."""
        return f"gases.{self.species}.{title}" if self.is_further else title

    def named(self, name: str) -> str:
        """Return the name of this gas's own block or Unknown."""
        return f"{name}_{self.species}" if self.is_further else name

    @field_validator("draws")
    @classmethod
    def _where_needed(cls, draws: DrawSettings | None, info: ValidationInfo) -> DrawSettings | None:
        return draws or (DrawSettings() if any(map(info.data.get, ("derived", "prediction", "checks"))) else None)

    @property
    def inputs(self) -> set[Path]:
        """Every file, pattern and store that a run reads."""
        own = self.model_copy(update={"output": None, "workdir": None, "imi": None, "cluster": None})
        return {*_paths_in(own), *(self.imi.inputs if self.imi else ())}


class RunFile(Settings):
    """Settings that can be run, since they say where the results go."""

    output: Folder


def _paths_in(value: object) -> Iterator[Path]:
    if isinstance(value, Path | BucketFile):
        yield cast(Path, value)
    elif isinstance(value, Scenario):
        yield from value.settings.inputs
    elif isinstance(value, Section | dict | list):
        for part in value if isinstance(value, list) else dict(value).values():
            yield from _paths_in(part)
