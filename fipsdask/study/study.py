"""Study: the problem and the tables that a run file describes, without a run."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any
from weakref import WeakKeyDictionary

import xarray as xr

from fipsdask.errors import InputError
from fipsdask.model.names import suggestion
from fipsdask.model.operators.matrices import Matrix, leaves
from fipsdask.model.operators.operator import Operator
from fipsdask.model.vector import Vector
from fipsdask.problem import Problem
from fipsdask.runtime.places import Store
from fipsdask.runtime.scratch import Scratch, check_visible
from fipsdask.runtime.sharing import Memo, sharing
from fipsdask.study import objects, scenarios
from fipsdask.study.built import Built
from fipsdask.study.settings import loading
from fipsdask.study.settings.schema import Settings
from fipsdask.study.sources import Source, open_source
from fipsdask.study.tables.tables import Tables
from fipsdask.study.validation import HeldOut

logger = logging.getLogger(__name__)

# A scratch folder goes when the last reference to it does. Each H keeps the one that it reads from.
_scratch_of: WeakKeyDictionary[Matrix, list[Scratch]] = WeakKeyDictionary()


class Study:
    """All that a run file describes, held in Python: footprints, observations, sectors, background, errors and totals.

    The keys are checked at once. The inputs are read on first use and only once, on the current Dask client or else in
    this process. ``Run(study)`` does what ``fipsdask run`` does.

    Parameters
    ----------
    settings : mapping
        A run file's keys, of which `output` is optional. A section is a mapping or an object such as `study.Sector`.
        Where a key names files, a Dataset, a DataArray or a DataFrame serves too.
    folder : path, default "."
        The folder from which relative paths count.

    Examples
    --------
    >>> study = fd.Study(fd.examples.study_settings())
    >>> posterior = fd.solve(study.problem())
    >>> posterior.mean["farms"].round(1).tolist()
    [1.3, 1.3, 1.3, 1.2]
    """

    def __init__(self, settings: Mapping[str, Any] | Settings, folder: str | os.PathLike[str] = ".") -> None:
        if not isinstance(settings, Mapping | Settings):
            raise TypeError(f"Expected a mapping, not {type(settings).__name__}. Open a run file with Study.from_file.")
        text = settings.text if isinstance(settings, Settings) else ""
        self.settings = loading.checked(Settings, settings, folder=Path(folder).expanduser(), text=text)
        self._main: Study | None = None  # if this is a scenario's study

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Study:
        """Return the study that a run file describes.

        Parameters
        ----------
        path : path
            The run file. Its relative paths count from its own folder.

        Returns
        -------
        Study

        Examples
        --------
        >>> from pathlib import Path
        >>> _ = Path("run.toml").write_text('problem = "problem.zarr"')
        >>> fd.Study.from_file("run.toml")
        Study(problem)
        """
        return cls(loading.read(Settings, Path(path).expanduser()))

    def problem(self) -> Problem:
        """Return the problem that a run would solve.

        Returns
        -------
        Problem
            Its H waits in a scratch folder for as long as it is in use. `Problem.to_zarr` keeps it for longer.

        Examples
        --------
        >>> study.problem().shape
        (16, 4)
        """
        return self._built.problem

    def held_out(self) -> HeldOut:
        """Return the observations that are modelled but not fitted, which test a posterior.

        Returns
        -------
        study.HeldOut
            Its `series` and `scores` are the tables that a run writes for its validation.

        Examples
        --------
        >>> len(study.held_out().obs)
        16
        """
        if (found := self._built.held_out) is None:
            raise InputError(
                "The study holds out no observation. List sites under 'validation', or give a section of "
                "'observations' the key validation = true. `left_out` counts any that were lost."
            )
        return found

    def weights(self, name: str) -> Operator:
        """Return the W of a table, whose values are ``W @ x`` plus its `constant`.

        Parameters
        ----------
        name : str
            The name of a table under `totals` or `aggregates`.

        Returns
        -------
        Operator
            Its rows are the table's, in the table's units, and its columns are the problem's state.

        Examples
        --------
        >>> (study.weights("domain") @ posterior.mean).values.round()
        array([597.])
        """
        return self._table(name)[0]

    def constant(self, name: str) -> Vector:
        """Return the part of a table that the state does not change, such as the emissions of fixed sectors.

        Parameters
        ----------
        name : str
            The name of a table under `totals` or `aggregates`.

        Returns
        -------
        Vector
            What to add to ``study.weights(name) @ x``.

        Examples
        --------
        >>> study.constant("domain").values.round()
        array([0.])
        """
        return self._table(name)[1]

    def basis(self, sector: str) -> xr.DataArray:
        """Return a map of a sector's elements, such as the regions that ``basis="auto"`` chose.

        Parameters
        ----------
        sector : str
            The name of the sector.

        Returns
        -------
        xarray.DataArray
            The elements count from 1 in the order of the state, and 0 is a cell of none. The map serves as another
            study's `basis`.

        Examples
        --------
        >>> study.basis("farms").values
        array([[1, 1, 2, 2],
               [1, 1, 2, 2],
               [3, 3, 4, 4]])
        """
        known = self._built.emissions.sectors if self._built.emissions else {}
        if sector not in known:
            raise InputError(f"The study has no sector {sector!r}. {suggestion(sector, known)}")
        return known[sector].basis()

    def candidates(self) -> dict[str, Any]:
        """Return the sites that have footprints and no observations, to see what they would be worth.

        The sites get the study's errors, hours, means and offsets. Footprints that cannot be used are counted in the
        log.

        Returns
        -------
        dict
            The arguments `forward`, `obs_cov`, `by` and `prior_cov` of `Posterior.candidates` and `Posterior.design`.

        Examples
        --------
        >>> posterior.candidates(study.weights("domain"), **study.candidates()).index.tolist()
        [('ch4', 'Town')]
        """
        if self._built.unobserved is None:
            raise InputError("Candidates are footprints without observations, and the study has no footprints.")
        with self._reading():
            offered, left_out = self._built.unobserved.candidates()
        for (what, reason), count in left_out.items():
            logger.info("Left out %s of the candidates' %s: %s.", f"{count:,}", what, reason)
        self._keep_scratch_for(offered["forward"])
        return offered

    @cached_property
    def scenarios(self) -> Mapping[str, Study]:
        """The Study of each scenario, by its name. Whichever is used first reads the footprints for all of them.

        Examples
        --------
        >>> loose = {"sectors": {"farms": {"std": "100%"}}}
        >>> varied = fd.Study(fd.examples.study_settings() | {"scenarios": {"loose": loose}})
        >>> list(varied.scenarios)
        ['loose']
        """
        found = {}
        for name, scenario in self.settings.scenarios.items():
            own = found[name] = object.__new__(Study)  # whose settings were checked with these
            own.settings, own._main = scenario.settings.model_copy(update={"output": None}), self
        return MappingProxyType(found)

    @property
    def gamma(self) -> float:
        """The gamma that a run would solve with: the key `gamma`, or else an IMI run's own. Pass it to `solve`.

        Examples
        --------
        >>> study.gamma
        1.0
        """
        return self._source.outline.gamma or self.settings.gamma

    @property
    def left_out(self) -> dict[tuple[str, str], int]:
        """The counts of what the problem does not use, by what it is and by the reason.

        Examples
        --------
        >>> study.left_out["footprints", "no observation"]
        16
        """
        return dict(self._built.left_out)

    @property
    def notes(self) -> list[str]:
        """Sentences on what was taken for what, which a run prints and puts in its report.

        Examples
        --------
        >>> study.notes[-1]
        'Sector farms: 4 elements a step, scale factors; one map at all times.'
        """
        return self._tables.notes(self._built)

    @cached_property
    def _scratch(self) -> Scratch:
        if self._main is not None:
            return self._main._scratch
        scratch = Scratch(self.settings.workdir)
        check_visible(scratch.folder, "Give the study a 'workdir' on a file system that they share.")
        return scratch

    @cached_property
    def _written(self) -> Settings:
        if self._main is not None:
            own = self._main._written.scenarios[str(self.settings.scenario)].settings
            return own.model_copy(update={"output": self._main.settings.output})
        return objects.written(self.settings, self._scratch.folder / "objects")

    @cached_property
    def _memo(self) -> Memo | None:
        """What the study and its scenarios have read."""
        if self._main is not None:
            return self._main._memo
        return {} if self.settings.scenarios else None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with scenarios.named(self._written), sharing(self._memo):
            yield

    @cached_property
    def _store(self) -> Store:
        """The folder of H, which holds the footprints of all scenarios once one of them asks for it."""
        if self._main is not None:
            return self._main._store
        store = self._scratch.folder / "footprints"
        if self.settings.footprints and self.scenarios:
            sources = [study._source for study in (self, *self.scenarios.values())]
            with objects.named(self._written), sharing(self._memo):
                scenarios.read_footprints(sources, store)
        return store

    @cached_property
    def _source(self) -> Source:
        with self._reading():
            return open_source(self._written)

    @cached_property
    def _tables(self) -> Tables:
        outline = self._source.outline
        with self._reading():
            return Tables.open(self._written, outline)

    @cached_property
    def _built(self) -> Built:
        source, store = self._source, self._store
        with self._reading():
            built = source.read(store)
        self._keep_scratch_for(built.problem.forward)
        if built.held_out is not None:
            self._keep_scratch_for(built.held_out.forward)
        return built

    def _keep_scratch_for(self, forward: Operator) -> None:
        for leaf in leaves(forward.matrix):
            _scratch_of.setdefault(leaf, []).append(self._scratch)

    def _table(self, name: str) -> tuple[Operator, Vector]:
        if name not in self._tables.rows:
            raise InputError(f"The study has no table {name!r}. {suggestion(name, self._tables.rows)}")
        built = self._built
        with self._reading():
            W, constant = self._tables.weights(name, built)
        return W, Vector(0.0 if constant is None else constant, W.rows)

    def __repr__(self) -> str:
        return f"Study({', '.join(key for key, _ in self.settings if key in self.settings.model_fields_set)})"
