"""What each site is worth to the totals, and which of the sites that only have footprints would help most."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from fipsdask.errors import InputError, NotGaussianError, PlanError, within
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.products.extras import chosen_tables, is_cheap, is_free, row_names, stacked, text_of
from fipsdask.pipeline.products.sheets import ResultTable
from fipsdask.posterior.posterior import Posterior
from fipsdask.solvers.statistics.sample import share_of
from fipsdask.study.settings.results import Worth
from fipsdask.study.tables import aggregates

MOST_SITES = 50  # of a run that does not ask for their worth


@dataclass(frozen=True)
class Network:
    """Posterior stds by the name of each table. A frame has a row for each group, and the table's rows as columns."""

    std: Mapping[str, pd.Series] = field(default_factory=dict)  # as they are
    worth: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # without the group
    candidates: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # with it
    design: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # with it and those above it
    notes: Sequence[str] = ()

    def tables(self, units: Mapping[str, str]) -> Iterator[tuple[str, ResultTable]]:
        columns = {"worth": "std_without", "candidates": "std_with", "design": "std_reached"}
        for name, column in columns.items():
            if frames := getattr(self, name):
                parts = {table: self._long(table, frame, column, units) for table, frame in frames.items()}
                long = pd.concat(parts, names=["table", "group", "row"])
                yield name, ResultTable.of(long.set_index("units", append=True))

    def _long(self, table: str, frame: pd.DataFrame, column: str, units: Mapping[str, str]) -> pd.DataFrame:
        now = np.tile(self.std[table].to_numpy(), len(frame))
        index = pd.MultiIndex.from_product([frame.index, frame.columns])
        long = pd.DataFrame({"units": units.get(table, ""), "posterior_std": now, column: np.ravel(frame)}, index)
        return long.assign(change=long[column] / long["posterior_std"] - 1)


def network(job: Job, posterior: Posterior) -> Network:
    """Without a section [worth], the sites of a run from footprints are weighed if that is cheap."""
    asked, space = job.settings.worth, job.problem.given.obs.space
    settings, sites = asked or Worth(), space.index.unique("site") if "site" in space.index.names else []
    has_few_sites = bool(job.settings.footprints) and 0 < len(sites) <= MOST_SITES
    may_read = job.settings.save_mole_fractions or share_of(job.problem.row_pass) == 1  # or an update would read all H
    if not asked and not (has_few_sites and may_read and is_cheap(posterior) and is_free(job, "worth")):
        return Network()
    if not (names := chosen_tables(job, settings.tables, bool(asked))):
        return Network()
    W, found = stacked(job, names), Network()

    def by_table(frame: pd.DataFrame, tables: Sequence[str] = names) -> dict[str, pd.DataFrame]:
        values, groups = frame.to_numpy(), text_of(frame.index)
        return {name: pd.DataFrame(values[:, W.rows.slices[name]], groups, row_names(job, name)) for name in tables}

    std = posterior.uncertainty(W)["posterior_std"].to_numpy()
    found = replace(found, std={name: pd.Series(std[W.rows.slices[name]], row_names(job, name)) for name in names})
    with within("worth"):
        if len(job.problem.obs) and (asked or len(sites) > 1):
            keys, _ = aggregates.read_groups(settings, space, list(space.blocks))
            found = replace(found, worth=by_table(posterior.worth(W, keys)))
        unobserved = job.built.unobserved
        count = 0 if unobserved is None else unobserved.receptors["site"].nunique()
        if not settings.count and (not count or (not asked and (count > MOST_SITES or not is_free(job, "candidates")))):
            return found
        try:
            if unobserved is None:
                raise InputError("'count' chooses among footprints without observations, so it needs [[footprints]].")
            offered, left_out = unobserved.candidates()
            found = replace(found, candidates=by_table(posterior.candidates(W, **offered)))
        except (InputError, NotGaussianError, PlanError) as error:
            if settings.count:
                raise
            return replace(found, notes=[f"The sites without observations are not weighed. {error}"])
    if settings.count:
        chosen = posterior.design(job.aggregates[names[0]], count=settings.count, **offered)
        found = replace(found, design=by_table(chosen, names[:1]))
    lost = [(reason, count) for (what, reason), count in left_out.items() if what == "footprints"]
    return replace(found, notes=[f"Left out {count:,} of the candidates' footprints: {why}." for why, count in lost])
