"""What a run reads, holds and writes beside its solve, as counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fipsdask.linalg.arrays import Ints
from fipsdask.model import aggregate
from fipsdask.pipeline.products.derived import Quantity
from fipsdask.study.built import Outline
from fipsdask.study.reading import Reading
from fipsdask.study.tables.tables import Tables


@dataclass(frozen=True, eq=False)
class Demand:
    reading: Reading
    rows: int  # of totals and aggregates
    derived_rows: int
    weights: int  # of those tables, at least
    held_out: Ints  # the size of each group
    cells: int = 0  # of the maps, which the rest describe too
    steps: int = 0
    sectors: int = 0
    countries: int = 0

    @classmethod
    def of(
        cls, outline: Outline, tables: Tables, derived: Mapping[str, Quantity], by: Sequence[Any], reading: Reading
    ) -> Demand:
        rows = sum(map(len, tables.rows.values()))
        weights = sum(int(W.matrix.weight.entries) for W in tables.aggregates.values())
        weights += sum(max(len(outline.state), len(table.rows)) for table in tables.totals.values())
        edges: Ints = np.zeros(1, np.int64)
        if by:
            edges = aggregate.sum(outline.observations, by).matrix.whole().csr().indptr
        held_out = edges[1:] - edges[:-1]
        derived_rows = sum(len(each.space) for each in derived.values())
        known = reading, rows, derived_rows, weights, held_out
        if (emissions := outline.emissions) is None:
            return cls(*known)
        recipe, countries = emissions.recipe, 0 if tables.countries is None else len(tables.countries.names)
        return cls(*known, emissions.grid.size, len(recipe.steps.over(recipe.period)), len(recipe.sectors), countries)
