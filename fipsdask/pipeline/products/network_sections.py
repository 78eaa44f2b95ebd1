"""The report's sections on what each site is worth, and on what the observations can tell apart."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import pandas as pd

from fipsdask.model.labels import counted
from fipsdask.pipeline.products.network import Network
from fipsdask.pipeline.products.resolution import Resolution
from fipsdask.pipeline.products.sections import MOST_ROWS, page_table, with_units
from fipsdask.pipeline.products.sheets import ResultTable
from fipsdask.report import matrices
from fipsdask.report.page import Exhibit, PageTable
from fipsdask.report.rounding import number

MOST_TABLES, MOST_TOTALS = 2, 5
NOTICEABLE = 0.005  # the change of a std that rounds to 1%
# For each of a Network's frames: a title, what a cell holds, the sentence on the best group, and the file.
KINDS = {
    "worth": (
        "What each site is worth",
        "without it",
        "{total} rests most on {group}: without it, the std would {change}.",
    ),
    "candidates": ("Which new site would help most", "with it", "For {total}, add {group}: the std would {change}."),
    "design": ("The best new sites, in order", "with it and those above it", ""),
}


def of_network(network: Network, units: Mapping[str, str]) -> Iterator[Exhibit]:
    for kind, (title, condition, sentence) in KINDS.items():
        for name, frame in list(getattr(network, kind).items())[:MOST_TABLES]:
            now = network.std[name]
            largest = np.sort(np.argsort(-now.to_numpy(), kind="stable")[:MOST_TOTALS])
            stds, now = frame.iloc[:, largest], now.iloc[largest]
            changes = stds / now.to_numpy() - 1
            if sentence:
                order = np.argsort(-changes.abs().max(axis=1).to_numpy(), kind="stable")
                stds, changes = stds.iloc[order], changes.iloc[order]
            text = f"Each cell is a total's posterior std {condition}. {kind}.csv has them all."
            heading, items = f"{title}: {with_units(name, units.get(name, ''))}", list(_best(changes, sentence))
            yield Exhibit(heading, text, table=_stds(now, stds, changes), items=items)
    if network.notes:
        yield Exhibit(items=network.notes)


def _best(changes: pd.DataFrame, sentence: str) -> Iterator[str]:
    """Yield for each total the group that changes its std most."""
    for total, own in changes.items():
        if sentence and own.abs().max() >= NOTICEABLE:
            change = own.iloc[best := own.abs().argmax()]
            words = "have no bound" if np.isinf(change) else f"{'rise' if change > 0 else 'fall'} by {abs(change):.0%}"
            yield sentence.format(total=total, group=own.index[best], change=words)


def _stds(now: pd.Series, stds: pd.DataFrame, changes: pd.DataFrame) -> PageTable:
    rows = [["as it is", *(number(std, std) for std in now)]]
    for group, own, moved in zip(stds.index[:MOST_ROWS], stds.to_numpy(), changes.to_numpy(), strict=False):
        cells = zip(own, now, moved, strict=True)
        rows.append([group, *(number(a, b) + (f" ({c:+.0%})" if abs(c) < np.inf else "") for a, b, c in cells)])
    more = len(stds) - MOST_ROWS
    return PageTable(["", *now.index], rows, note=f"… and {counted(more, 'more row')}." if more > 0 else "")


def of_resolution(resolved: Resolution, std_of: Mapping[str, pd.Series]) -> Iterator[Exhibit]:
    """`std_of` gives the tables to show with their posterior stds, by which the rows of a long one are chosen."""
    if resolved.dofs is not None and len(resolved.dofs) > 1:
        text = "How many independent numbers the observations determine in each block of the state."
        yield Exhibit("Degrees of freedom for signal", text, table=page_table(ResultTable.of(resolved.dofs)))
    for name in [name for name in std_of if len(resolved.correlations.get(name, ())) > 1][:MOST_TABLES]:
        pairs = resolved.correlations[name]
        kept = np.sort(np.argsort(-std_of[name].to_numpy(), kind="stable")[: matrices.MOST_ROWS])
        shown = {"Posterior correlation": (pairs := pairs.iloc[kept, kept])}
        text = "Totals with a strongly negative correlation are better known as a sum than apart."
        if name in resolved.kernels:
            shown["Averaging kernel"] = resolved.kernels[name].reindex_like(pairs)
            text += " The kernel says how a row's estimate follows a column's truth: ideally 1 on the diagonal alone."
        if len(kept) < len(std_of[name]):
            text += f" These are the {len(kept)} least certain of {len(std_of[name]):,}. resolution.csv has them all."
        yield Exhibit(name, text, partial(matrices.draw, shown), name=f"resolution-{name}")
