"""The keys of a run file, with their types and defaults."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from fipsdask import gases, limits
from fipsdask.linalg.convergence import Convergence
from fipsdask.readers.bucket import BucketFile
from fipsdask.readers.paths import as_path
from fipsdask.study.settings.assembled import Imi, Matrices, Regression
from fipsdask.study.settings.background import Background
from fipsdask.study.settings.choosing import Filter, Validation
from fipsdask.study.settings.cluster import Cluster
from fipsdask.study.settings.fluxes import Sector, State, Totals
from fipsdask.study.settings.gases import FurtherGas, MoleFraction
from fipsdask.study.settings.measurements import Errors, Footprints, Observations
from fipsdask.study.settings.presentation import Figures, Units
from fipsdask.study.settings.results import (
    Aggregate,
    Calibration,
    Checks,
    CrossValidation,
    Derived,
    DrawSettings,
    Prediction,
    Resolution,
    Worth,
)
from fipsdask.study.settings.scenarios import Scenario
from fipsdask.study.settings.values import (
    Count,
    FileName,
    Folder,
    Positive,
    Section,
    Sections,
    Some,
    StorePlace,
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


class Settings(Section):
    """All that a study describes."""

    output: Folder | None = None
    """The folder or `s3://` URL for the results."""
    problem: StorePlace | None = None
    """A store that `Problem.to_zarr` wrote, as a folder or an `s3://` URL. A file gives its problem in exactly one way:
    by this key, or by `footprints`, `imi`, `matrices` or `regression`."""
    imi: Imi | None = None
    """A run of the Integrated Methane Inversion."""
    matrices: Matrices | None = None
    """H and its vectors, in one NetCDF, Zarr or npz file."""
    regression: Regression | None = None
    """A linear regression on a CSV table."""
    footprints: Sections[Footprints] = []
    """The footprints. Repeat the section for sets that need different keys. They need `species`, `observations`,
    `sectors` and `background` too."""
    observations: Sections[Observations] = []
    """The observations. Repeat the section for sets that need different keys."""
    species: Annotated[str, Field(min_length=1)] | None = None
    """The gas, such as `"ch4"`, which a run from footprints needs. A file that says it holds another gas is refused."""
    molar_mass: Positive | None = None
    """The molar mass of the gas, in g/mol. It is known for the common gases and halocarbons."""
    mole_fraction: MoleFraction | None = None
    """The unit of the stored observations and offsets. By default it is ppm for CO2, ppb for CH4, N2O, CO and H2, and
    ppt for other gases."""
    state: State = State()
    """The period, the steps and the area that are solved for."""
    sectors: dict[FileName, Sector] = {}
    """The inventories, each under a name of your choice."""
    background: Background | None = None
    """The mole fraction without the emissions of the domain."""
    errors: Errors = Errors()
    """The errors of the model."""
    sites: Some[str] | None = None
    """The sites to fit, in any letter case. `"TAC"` stands for all of a tower's inlets, and `"TAC-100m"` for one. By
    default all are fitted."""
    filters: dict[FileName, Filter] = {}
    """Tests that data must pass, each under a name of your choice."""
    validation: Validation | None = None
    """Sites that are modelled and scored but not fitted."""
    gases: dict[FileName, FurtherGas] = {}
    """Further gases that the sectors emit, each under its name."""
    save_mole_fractions: bool = True
    """Whether to write `mole_fractions.nc`. That takes a pass over H if it has over 20,000 rows or 4 million
    entries."""
    method: Word[str] = "auto"
    """How to solve: `"state"`, `"observation"`, `"sequential"` or `"iterative"`. With `"auto"`, the plan chooses."""
    gamma: Positive = 1.0
    """A number that divides the covariance of the observations' errors, so that below 1 they count for less. An IMI run
    takes its config's `Gamma` unless you give this key."""
    gamma_sweep: Annotated[Some[Positive], at_most(limits.GAMMAS)] | None = None
    """Gammas to compare in `gamma_sweep.csv`. The other results keep `gamma`."""
    tolerance: Annotated[float, Field(gt=0, lt=1)] = Convergence.tolerance
    """The error at which the iterative method stops."""
    max_iterations: Annotated[Count, at_most(limits.ITERATIONS)] = Convergence.max_iterations
    """The iterations after which the iterative method fails. Where the posterior is sampled, it is the most steps of
    each chain."""
    effective_size: Annotated[int, Field(ge=100), at_most(limits.EFFECTIVE_SIZE)] | None = None
    """Chains run until every element and Unknown that they sample has this many effective draws. By default that is 400
    to 4,000 with a lognormal block, by the size of the state, and otherwise 1,000."""
    workdir: Folder | None = None
    """Where to keep the checkpoints, and a scratch folder that is removed after the run. It is a folder that every
    worker sees, or an `s3://` URL. By default it is `.fipsdask` in the output folder."""
    totals: dict[FileName, Totals] = {}
    """Tables of emissions by region and period, each under a name of your choice."""
    aggregates: dict[FileName, Aggregate] = {}
    """Tables of sums or means of the state's elements, each under a name of your choice."""
    derived: dict[FileName, Derived] = {}
    """Quantities that are computed in every draw, each under a name of your choice."""
    prediction: Prediction | None = None
    """Predictions of the observations."""
    checks: Checks | None = None
    """Comparisons of the observations with simulated ones."""
    draws: Annotated[DrawSettings | None, Field(validate_default=True)] = None
    """Draws from the posterior, which give the tables their quantiles."""
    cross_validation: CrossValidation | None = None
    """Scores of how well the other observations predict each group."""
    calibration: Calibration | None = None
    """A test of how often the intervals hold a simulated truth."""
    worth: Worth | None = None
    """Which observations constrain which total, and which new sites would help most."""
    resolution: Resolution | None = None
    """Which totals the observations tell apart."""
    scenarios: dict[str, Scenario] = {}
    """The same problem with some keys changed, each under a name of your choice. They are solved in the same run."""
    units: Units = Units()
    """The units of a problem that states none."""
    figures: Figures | None = None
    """The report's figures as files, and the style of its maps."""
    cluster: Cluster = Cluster()
    """Where the workers are. By default they are processes on this machine."""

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

    output: Folder = Field(description=Settings.model_fields["output"].description)


def _paths_in(value: object) -> Iterator[Path]:
    if isinstance(value, Path | BucketFile):
        yield as_path(value)
    elif isinstance(value, Scenario):
        yield from value.settings.inputs
    elif isinstance(value, Section | dict | list):
        for part in value if isinstance(value, list) else dict(value).values():
            yield from _paths_in(part)
