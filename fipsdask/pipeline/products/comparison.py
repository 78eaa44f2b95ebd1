"""The totals of the main problem and of its scenarios, side by side: as a table, and as a section of the report."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd

from fipsdask.model.labels import counted
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.outcome import MOMENTS, Outcome
from fipsdask.pipeline.products import comparison_figure as figure
from fipsdask.pipeline.products.sheets import ResultTable
from fipsdask.report.page import Exhibit, PageTable

MAIN = "(main)"  # which no scenario can be named
VALUES = [*MOMENTS, "change", "observations", "reduced_chi2"]
OWN = {"table", "scenario", "units", *VALUES}


@dataclass(frozen=True)
class Comparison:
    outcomes: Mapping[str, Outcome]  # with MAIN first
    changes: Mapping[str, str]  # what each scenario does

    @classmethod
    def of(cls, job: Job, main: Outcome, scenarios: Mapping[str, Outcome]) -> Comparison:
        return cls({MAIN: main, **scenarios}, {name: own.changes for name, own in job.settings.scenarios.items()})

    @cached_property
    def frame(self) -> pd.DataFrame:
        """The scenarios follow each other within each row of each table."""
        frame = pd.concat([part for name in self.outcomes for part in self._parts(name)], ignore_index=True)
        keys = ["table", *(name for name in frame if name not in OWN), "units"]
        frame[keys] = frame[keys].fillna("")
        rows = frame.groupby(keys, sort=False).ngroup()
        main = frame["posterior_mean"].where(frame["scenario"] == MAIN).groupby(rows).transform("first")
        frame["change"] = frame["posterior_mean"] - main
        order = np.lexsort((rows, pd.factorize(frame["table"])[0]))
        return frame.iloc[order][[*keys, "scenario", *VALUES]].reset_index(drop=True)

    def _parts(self, name: str) -> Iterator[pd.DataFrame]:
        outcome = self.outcomes[name]
        fit = {"observations": outcome.observations, "reduced_chi2": outcome.reduced_chi2}
        for table, own in outcome.totals.items():
            labels = {f"{level}_label" if level in OWN else level: text for level, text in own.labels.items()}
            yield pd.DataFrame(labels | own.values).assign(table=table, units=own.units, scenario=name, **fit)

    @property
    def table(self) -> ResultTable:
        labels, units = self.frame.drop(columns=VALUES), ""
        if labels["units"].nunique() == 1:
            units = labels.pop("units").iloc[0]
        shown = {name: name for name in VALUES if name != "observations"}
        caption = "the change is from the posterior mean of the main run"
        return ResultTable(labels, self.frame[VALUES], caption, shown, units)

    def exhibits(self) -> Iterator[Exhibit]:
        """Yield the figure, and what sets the scenarios apart."""
        panels, count = self._panels()
        text = "Means with 95% intervals of ± 1.96 standard deviations. The band is the main run's posterior interval."
        if count > len(panels):
            text += f" The figure shows {len(panels)} of the {count:,} totals: the largest of each table in turn."
        if len(self.outcomes) > figure.MOST_SCENARIOS:
            text += f" It shows the first {figure.MOST_SCENARIOS - 1} of {counted(len(self.changes), 'scenario')}."
        if panels:
            yield Exhibit("Totals by scenario", text, partial(figure.draw, panels, MAIN), name="scenarios")
        rows = [
            (name, self.changes.get(name, ""), own.method, f"{own.observations:,}", f"{own.reduced_chi2:.2f}")
            for name, own in self.outcomes.items()
        ]
        headings = ("scenario", "what it does", "method", "observations", "reduced chi-squared")
        yield Exhibit("The scenarios", table=PageTable(headings, rows, 3))
        main, others = self.outcomes[MAIN], {name: self.outcomes[name] for name in self.changes}
        lost = [
            (name, what, why, f"{count:,}")
            for name, own in others.items()
            if own.left_out != main.left_out
            for what, why, count in own.left_out or [("nothing", "", 0)]
        ]
        if lost:
            table = PageTable(("scenario", "what", "reason", "count"), lost, 3)
            yield Exhibit("What scenarios leave out, where it differs from the main run", table=table, is_folded=True)
        if notes := [f"{name}: {note}" for name, own in others.items() for note in own.notes if note not in main.notes]:
            yield Exhibit("Notes on the scenarios", items=notes, is_folded=True)

    def _panels(self) -> tuple[list[figure.Panel], int]:
        """Return the totals to draw, and the count of all. The tables take turns, each with its largest total left."""
        frame = self.frame
        levels = [name for name in frame if name not in OWN and frame[name].nunique() > 1]
        keys = [name for name in frame if name not in ("scenario", *VALUES)]
        rows = frame.groupby(keys, sort=False).ngroup()
        firsts = frame[~rows.duplicated()]
        ranks = firsts["posterior_mean"].abs().groupby(firsts["table"]).rank(method="first", ascending=False)
        panels = []
        for k in ranks.nsmallest(figure.MOST_PANELS).index.sort_values():
            title = ", ".join(dict.fromkeys(filter(None, frame.loc[k, ["table", *levels]])))
            moments = frame[rows == rows[k]].set_index("scenario")[list(MOMENTS)]
            names = list(self.outcomes)[: figure.MOST_SCENARIOS]
            panels.append(figure.Panel(title, str(frame.at[k, "units"]), moments.reindex(names)))
        return panels, len(firsts)
