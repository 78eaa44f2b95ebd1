"""What tells whether an earlier solve of a stored problem has done some of the work, and where that is kept."""

from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np

from fipsdask.errors import StoreError
from fipsdask.linalg.arrays import Floats, as_indices, as_run, fetch, offsets, spans
from fipsdask.runtime.places import Store
from fipsdask.solvers.gaussian.sequential.assembly import Rows
from fipsdask.solvers.statistics.checkpoint_keys import names_of, probed
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.store.arrays import Entry, digest
from fipsdask.store.checkpoints import Arrays, Checkpoints, read_checkpoints, write_checkpoint
from fipsdask.store.forward import source_of
from fipsdask.store.manifest import checksum


@dataclass(frozen=True, eq=False)
class Identity:
    """A number for each label of the state and each row of H, which stays the same while the problem grows."""

    folder: Store
    elements: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, data: Pass) -> Identity | None:
        """Return None for a problem that has no checkpoints."""
        stored, rows = source_of(data.inputs)
        if data.checkpoints is None or stored is None:
            return None
        names, release = names_of(data.inputs.prior.space), version("fipsdask")
        found = stored.fingerprints(map(as_indices, spans(stored.bands)), names)
        keys = np.array([int(checksum([release, each])[:16], 16) for each in found], np.uint64)
        bands = np.searchsorted(stored.bands, rows, "right") - 1
        return cls(data.checkpoints / "sequential", names, keys[bands] + (rows - stored.bands[bands]).astype(np.uint64))

    def span_keys(self, rows: Rows, gamma: float) -> list[str]:
        """Return for each span a checksum of all that it and the earlier spans depend on."""
        schedule, variables, pieces = rows.schedule, rows.schedule.variables, rows.schedule.pieces
        by_window, errors = np.argsort(schedule.element_windows, kind="stable"), _errors(rows)
        edges = offsets(np.bincount(schedule.element_windows, minlength=len(schedule.sizes)))
        roots = [(owner, digest(fetch(root))) for owner, root in variables.roots.items()]
        keys = [checksum([version("fipsdask"), gamma, roots])]
        for span, (windows, members) in enumerate(zip(schedule.spans, schedule.members, strict=True)):
            elements, own = as_run(by_window[edges[windows.start] : edges[windows.stop]]), schedule.rows(span)
            placed, links = variables.placement[elements], pieces.links[own]
            linked, born = links[links >= 0], slice(*np.searchsorted(variables.births, [windows.start, windows.stop]))
            arrays = [
                *(self.elements[elements], rows.prior[elements], placed.data, placed.indices, placed.indptr),
                *(members, variables.births[born], schedule.counts[windows], variables.owners[born]),
                *(variables.parents[born], variables.decays[born], variables.weights[born]),
                *(self.rows[own], rows.values[own], pieces.windows[own], np.diff(pieces.codes[own]) != 0),
                *(errors[own], pieces.chains[own], links >= 0, variables.links[linked], pieces.link_places[linked]),
            ]
            keys.append(checksum([keys[-1], *map(digest, arrays)]))
        return keys[1:]


def _errors(rows: Rows) -> Floats:
    """Return numbers that change if any entry of R does, but for those that the pieces' chains describe."""
    pieces, order = rows.schedule.pieces, rows.schedule.order
    is_first = np.diff(pieces.codes[order], prepend=-1) != 0
    probe = np.empty(len(order))
    probe[order] = 2 + np.sin(np.arange(len(order)) - np.flatnonzero(is_first)[np.cumsum(is_first) - 1])
    is_plain = ~pieces.is_chained
    return np.where(is_plain, probed(pieces.noise, probe * is_plain), 0.0) if is_plain.any() else np.zeros(len(order))


def load_latest(folder: Store) -> tuple[Entry, dict[str, np.ndarray]] | None:
    """Return the description and the arrays that `replace_latest` has left in a folder, if they are whole."""
    for kept in read_checkpoints(folder):
        with suppress(StoreError):
            return kept.about, {name: array.load() for name, array in kept.arrays.items()}
    return None


def replace_latest(folder: Store, arrays: Arrays, about: Entry) -> None:
    Checkpoints(folder).keep_only([write_checkpoint(folder, arrays, about).name])
