"""The rows of one gas that remain once their footprints are read, and what there is to say of them."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fipsdask.errors import within
from fipsdask.model.labels import counted
from fipsdask.readers.footprint_files.edges import EDGES
from fipsdask.study.footprints import influence
from fipsdask.study.footprints.backgrounds import with_offsets
from fipsdask.study.footprints.baselines import completed
from fipsdask.study.footprints.survey import Survey
from fipsdask.study.observations.filters import LeftOut, of_local_influence, without
from fipsdask.study.observations.means import well_covered
from fipsdask.study.steps import Period


def usable(survey: Survey, facts: pd.DataFrame | None) -> tuple[pd.DataFrame, LeftOut]:
    """Return the rows with their `facts`. Without any, return those to expect if all footprints are of use."""
    rows, left_out = survey.chosen.rows, survey.chosen.left_out.copy()
    if facts is None:
        rows = rows.assign(signal=1.0, **dict.fromkeys([*EDGES, *survey.recipe.rests], 0.0))
    else:
        rows = _readable(survey, rows.join(facts, on="receptor"), left_out)
        for name, test in survey.chosen.local.items():
            rows = of_local_influence(name, test, rows, influence.column_of(influence.radius_of(test)), left_out)
    # The fitted means decide which offsets there are, and those decide which held-out means are whole.
    rows = well_covered(with_offsets(survey, well_covered(rows, left_out), left_out), left_out)
    without(rows, rows["is_held"], "held out for validation", left_out)
    boundary = survey.settings.background and survey.settings.background.boundary
    edges = rows[list(EDGES)].sum(axis=1)
    rest = rows[survey.recipe.rests].sum(axis=1)
    offset = rest + rows["background"] + (0.0 if boundary and boundary.std is not None else edges)
    return rows.assign(baseline=rows["background"] + edges, offset=offset), left_out


def _readable(survey: Survey, rows: pd.DataFrame, left_out: LeftOut) -> pd.DataFrame:
    """Leave out the receptors whose footprints turned out to be of no use."""
    if survey.baselines is not None:
        with within(survey.settings.section("background.boundary")):
            rows[list(EDGES)] = completed(rows, survey.files)
    for reason, is_lost in {
        "holds only fills": rows["is_missing"] > 0,
        "has no boundary values": rows[list(EDGES)].isna().any(axis=1),
    }.items():
        rows = without(rows, is_lost[rows.index], reason, left_out, f"its footprint {reason}")
    if len(beyond := rows[rows["uncovered"] > 0]):
        row = beyond.iloc[0]
        sector, span = survey.recipe.sectors[int(row["uncovered"]) - 1], row[["earliest", "latest"]].to_numpy(np.int64)
        with within(f"sectors.{sector.name}"):
            raise sector.inventory.lacks(
                f"{Period(*span.astype('M8[s]'))}, which {survey.files[row['file']].path} sees"
            )
    return rows


def explain_emptiness(survey: Survey, rows: pd.DataFrame, left_out: LeftOut) -> str | None:
    """Return why there is nothing to fit, if so, or raise if that is a fault."""
    if not rows["is_held"].all():
        return None
    paths = [survey.files[number].path for number in survey.receptors["file"].unique()]
    return survey.chosen.offered.explain(survey.settings, survey.period, paths or [survey.files[0].path], left_out)


def notes_on(survey: Survey, rows: pd.DataFrame, means: int, left_out: LeftOut) -> Iterator[str]:
    """Yield sentences on the fitted `rows`, which make so many `means`."""
    settings = survey.settings
    of_gas = f" of {settings.species}" if settings.is_further or settings.gases else ""
    then = f", and those to {counted(means, 'mean')}" if means < len(rows) else ""
    observations = counted(int(rows["count"].sum()), "observation")
    yield f"{observations}{of_gas} averaged to {counted(len(rows), 'footprint')}{then}."
    if any(survey.files[number].is_resolved for number in rows["file"].unique()):
        yield "The time-resolved footprints are used. For the integrated ones, set time_resolved = false."
        if lost := left_out["footprints", "holds only fills"]:
            yield (
                f"The time-resolved values are only fills in {counted(lost, 'footprint')}, which the run leaves out. "
                "The integrated ones would serve all receptors, but cannot see the daily cycle of the fluxes."
            )
    if "prior_terms" in rows and rows["prior_terms"].any():
        terms = f"{rows['prior_terms'].mean():.4g} {settings.obs_units}"
        yield f"Columns are shown as retrieved. Their background holds the retrieval's prior terms, {terms} on average."
    if rows["lifetime"].notna().any() and survey.baselines is None:
        yield "The gas is short-lived. Its background is taken as it arrives at the site, with no further loss."
