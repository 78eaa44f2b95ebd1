"""Chunks of draws that were dear to make, kept so that a run which was killed makes only the others."""

import time
from dataclasses import dataclass

import numpy as np

from fipsdask.inference.protocol import Drawer, Inference
from fipsdask.linalg.arrays import Floats, as_indices
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.store.arrays import digest
from fipsdask.store.manifest import checksum
from fipsdask.store.unfinished import Steps, is_due


def resumable_draws(inference: Inference, seed: int, count: int) -> tuple[Drawer, Floats]:
    """Return what `inference.draws` does, with a drawer that keeps dear chunks and finds those that are kept."""
    drawer, unknowns = inference.draws(seed, count)
    if (steps := inference.kept_draws) is not None:
        drawer = _Keeping(drawer, steps, checksum([int(seed), digest(np.ascontiguousarray(unknowns))]))
    return drawer, unknowns


@dataclass(frozen=True, eq=False)
class _Keeping:
    """A chunk is named by its first and last draw. So it also serves on a cluster that cuts the draws otherwise."""

    drawer: Drawer
    steps: Steps
    key: str

    def __call__(self, noise: RandomStreams) -> Floats:
        wanted = as_indices(noise.draws)
        panel, is_missing = self._kept(wanted)
        began = time.monotonic()
        if panel is None:
            panel = self.drawer(noise)
        elif is_missing.any():
            panel[:, is_missing] = self.drawer(noise.take(np.flatnonzero(is_missing)))
        is_run = wanted[-1] - wanted[0] + 1 == len(wanted)
        if is_missing.any() and is_run and is_due(began, panel.nbytes):
            self.steps.write(f"{self.key}-{wanted[0]}-{wanted[-1]}", {"draws": np.ascontiguousarray(panel)})
        return panel

    def _kept(self, wanted: np.ndarray) -> tuple[Floats | None, np.ndarray]:
        """Return a panel with the draws that are kept, if any is, and which of its columns are yet to be drawn."""
        panel, is_missing = None, np.ones(len(wanted), bool)
        for name in self.steps.names():
            key, first, last = name.split("-")
            here = is_missing & (int(first) <= wanted) & (wanted <= int(last))
            if key == self.key and here.any() and (kept := self.steps.read(name)) is not None:
                if panel is None:
                    panel = np.empty((len(kept["draws"]), len(wanted)))
                panel[:, here] = kept["draws"][:, wanted[here] - int(first)]
                is_missing &= ~here
        return panel, is_missing
