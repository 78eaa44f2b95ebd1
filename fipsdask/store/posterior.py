"""A posterior in a store: its problem, its mean, and what its method keeps from the pass over H.

Factors are not stored. They follow from the rest without H, so the format does not depend on how they are made.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fipsdask.linalg.arrays import Floats, ValueOrRef, fetch
from fipsdask.model.inputs import Inputs
from fipsdask.runtime.graphs import map_tasks
from fipsdask.store.access import check_access
from fipsdask.store.arrays import Entry, StoredArray
from fipsdask.store.commits import writing
from fipsdask.store.forward import check_storable
from fipsdask.store.manifest import Location, Reader, Writer, reading
from fipsdask.store.problem import read_inputs, write_inputs


@dataclass(frozen=True)
class Saved:
    method: str
    gamma: float
    mean: Floats
    statistics: Mapping[str, ValueOrRef[np.ndarray]]


def save_posterior(inputs: Inputs, saved: Saved, location: Location, overwrite: bool) -> None:
    check_storable(inputs)
    with writing(location, "posterior", overwrite) as writer:
        check_access(writer.store / writer.group)
        written = map_tasks("write posterior", _write, saved.statistics.items(), Writer(writer.store, writer.group))
        writer.content.update(
            method=saved.method,
            gamma=saved.gamma,
            mean=writer.array("mean", saved.mean),
            statistics=dict(zip(saved.statistics, written, strict=True)),
            problem=write_inputs(writer, inputs, may_refer=True),
        )


def _write(item: tuple[str, ValueOrRef[np.ndarray]], writer: Writer) -> Entry:
    return writer.array(f"statistics-{item[0]}", fetch(item[1]))


def load_posterior(location: Location) -> tuple[dict[str, Any], Saved]:
    """Return the arguments of the Problem, and what was solved."""
    return reading(location, "posterior", _read)


def _read(reader: Reader) -> tuple[dict[str, Any], Saved]:
    check_access(reader.store)
    content = reader.content
    statistics = {name: StoredArray(reader.store, entry) for name, entry in content["statistics"].items()}
    saved = Saved(content["method"], content["gamma"], reader.array(content["mean"]), statistics)
    return read_inputs(reader, content["problem"]), saved
