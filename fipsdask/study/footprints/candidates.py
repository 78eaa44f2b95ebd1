"""The sites that have footprints and no observations, as rows that could be added to the problem."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Sparse
from fipsdask.model import labels
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.readers.footprint_files.catalog import places
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.footprints import covariances
from fipsdask.study.footprints.averaging import mean_forward
from fipsdask.study.footprints.backgrounds import backgrounds
from fipsdask.study.footprints.ingest import Ingested
from fipsdask.study.footprints.survey import Survey
from fipsdask.study.footprints.usable import usable
from fipsdask.study.observations import filters
from fipsdask.study.observations.filters import LeftOut, without
from fipsdask.study.observations.hours import at_wanted_hours
from fipsdask.study.observations.means import by_window
from fipsdask.study.settings.measurements import Observations

OWN_OFFSETS = "offset of candidates"
SAMPLING = ("hours", "hours_timezone", "average", "least_footprints")  # the keys that candidates take over


@dataclass(frozen=True, eq=False)
class Unobserved:
    """A study's footprints of the main gas. The candidates' rows are made from them only when asked for."""

    survey: Survey
    ingested: Ingested
    emissions: Emissions
    is_shared: bool

    @property
    def receptors(self) -> pd.DataFrame:
        """Those of the sites without any observation. A column's are left out: it has no kernel until it is seen."""
        every, chosen = self.survey.receptors, self.survey.chosen
        sites = places(every)
        is_known = sites.isin([*sites.loc[chosen.rows["receptor"]], *chosen.sites])
        rows = every.assign(site=sites)[~is_known & ~every["is_column"]]
        return rows.rename_axis("receptor").reset_index().sort_values(["site", "time"], ignore_index=True)

    def candidates(self) -> tuple[dict[str, Any], LeftOut]:
        """Return the arguments of `Posterior.candidates`, and the counts of the footprints that are left out."""
        survey, state, left_out = self.survey, self.emissions.prior.space, Counter[tuple[str, str]]()
        if not len(rows := self.receptors):
            raise InputError("Every site of the footprints has observations, so there are no candidates.")
        rows = self._within_state(self._sampled(rows, left_out), left_out)
        rows, left_out = usable(
            replace(survey, chosen=replace(survey.chosen, rows=rows, left_out=left_out)), self.ingested.facts
        )
        if not len(rows := self._with_background(rows, left_out)):
            counts = "; ".join(f"{reason}: {count:,}" for (_, reason), count in (+left_out).items())
            raise InputError(f"No footprint of a candidate can be used ({counts}).")
        added, own, prior_cov = self._background(rows)
        means, weights = by_window(rows.assign(value=rows["baseline"] + rows["signal"]))
        space = Space({str(survey.settings.species): pd.MultiIndex.from_frame(means[["site", "time"]])})
        stored, columns = rows["row"].to_numpy(np.int64), Space({**state.blocks, **own})
        matrix = mean_forward(self.ingested, stored, weights, self.emissions, added, self.is_shared)
        settings = survey.settings.model_copy(
            update={"errors": survey.settings.errors.model_copy(update={"relative_to": "modelled"})}
        )
        errors = covariances.of_observations(settings, means)
        arguments = {"forward": Operator(matrix, space, columns), "obs_cov": errors, "by": "site"}
        return arguments | {"prior_cov": prior_cov}, +left_out

    def _sampled(self, rows: pd.DataFrame, left_out: LeftOut) -> pd.DataFrame:
        """Give the receptors the hours, the means, the typical precision and the filters of the real sites."""
        survey, settings, lost = self.survey, self.survey.settings, Counter[str]()
        middles = rows["begin"] + (rows["end"] - rows["begin"]) / 2
        rows = at_wanted_hours(rows.assign(middle=middles), self._sampling(), lost)
        left_out.update({("footprints", reason): count for reason, count in lost.items()})
        std = survey.chosen.rows["std"].median() if len(survey.chosen.rows) else 0.0
        rows = rows.assign(species=str(settings.species), units=settings.obs_units, std=std, correlation=0.0, count=0)
        rows = rows.assign(value=np.nan, background=0.0, kernel_sum=1.0, is_held=False)
        tests = {name: test for name, test in settings.filters.items() if test.of == "footprints" and not test.is_local}
        return filters.of_footprints(tests, rows, survey.files, left_out)

    def _sampling(self) -> Observations:
        settings = self.survey.settings
        hours = {"hours": settings.worth.hours} if settings.worth and settings.worth.hours else {}
        sections = [own.model_copy(update=hours) for own in settings.observations if not own.validation]
        first = sections[0] if sections else settings.observations[0]
        if not hours and any(getattr(own, key) != getattr(first, key) for own in sections for key in SAMPLING):
            raise InputError(
                "The sections of observations keep different hours, so those of the candidates are not clear. "
                "Give them under [worth], like hours = [12, 16]."
            )
        return first

    def _within_state(self, rows: pd.DataFrame, left_out: LeftOut) -> pd.DataFrame:
        facts, numbers = self.ingested.facts.loc[rows["receptor"]].set_axis(rows.index), self.emissions.numbers
        seen = facts[["earliest", "latest"]].dropna()
        steps = self.survey.recipe.steps.at(seen.to_numpy(np.int64).astype("M8[s]").ravel()).reshape(-1, 2)
        beyond = seen.index[(steps[:, 0] < numbers.start) | (steps[:, 1] >= numbers.stop)]
        is_lost = (facts["uncovered"] > 0) | rows.index.isin(beyond)
        return without(rows, is_lost, "sees fluxes outside the state's steps", left_out)

    def _is_own(self, block: str) -> bool:
        background = self.survey.settings.background
        return bool(block == "offset" and background and background.offsets and background.offsets.by_site)

    def _places(self, block: str, index: pd.Index) -> np.ndarray:
        """Return the position in the state of each of a block's labels, or -1."""
        state = self.emissions.prior.space
        if block not in state.blocks:
            return np.full(len(index), -1)
        found = labels.locate(index, state[block])
        return np.where(found < 0, -1, state.slices[block].start + found)

    def _with_background(self, rows: pd.DataFrame, left_out: LeftOut) -> pd.DataFrame:
        """Leave out the rows that need an element of a shared background which the state does not have."""
        is_lost = pd.Series(False, rows.index)
        for name, block in backgrounds(self.survey, rows):
            if not self._is_own(name) and block.entries is not None:
                is_lost |= abs(block.entries) @ (1.0 * (self._places(name, block.labels) < 0)) > 0
        return without(rows, is_lost, "no background is fitted at its time", left_out)

    def _background(self, rows: pd.DataFrame) -> tuple[Sparse, dict[str, pd.Index], dict[str, Any] | None]:
        """Return the background's part of H, and the labels and the prior of the sites' own offsets, which end it."""
        size = self.emissions.prior.space.size
        added, own = sparse.csr_array((len(rows), size)), None
        for name, block in backgrounds(self.survey, rows):
            assert block.entries is not None
            if self._is_own(name):
                own = block
            else:
                entries = block.entries.tocoo()
                columns = self._places(name, block.labels)[entries.col]
                added += sparse.csr_array((entries.data, (entries.row, columns)), added.shape)
        if own is None:
            return added, {}, None
        return sparse.hstack([added, own.entries], format="csr"), {OWN_OFFSETS: own.labels}, {OWN_OFFSETS: own.spread}
