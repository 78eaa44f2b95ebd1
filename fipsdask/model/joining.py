"""Put two sets of observations of one state together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.linalg import composites
from fipsdask.linalg.arrays import Floats, Ints, as_indices, as_run, inverse_order, offsets, spans
from fipsdask.linalg.structures import Diagonal, Structure
from fipsdask.model.correlation import Independent
from fipsdask.model.covariance import Model, Role
from fipsdask.model.inputs import Inputs
from fipsdask.model.labels import counted, respelled
from fipsdask.model.space import Space
from fipsdask.model.vector import Vector


@dataclass(frozen=True, eq=False)
class Joined(Model):
    """A model on each of several spaces, with no correlation between them, on the labels of all."""

    models: tuple[Model, ...]
    spaces: tuple[Space, ...]

    def structure(self, space: Space, role: Role) -> Structure:
        order = _order(self.spaces)
        used = np.ones(len(order), bool) if role.used is None else role.used[inverse_order(order)]
        runs = spans(offsets([own.size for own in self.spaces]))
        parts = zip(self.models, self.spaces, runs, strict=True)
        whole = composites.block_diagonal(
            [model.structure(own, replace(role, used=used[run])) for model, own, run in parts]
        )
        return whole if isinstance(as_run(order), slice) else composites.submatrix(whole, order)


def _order(spaces: Sequence[Space]) -> Ints:
    """Return where each label stands in the spaces laid end to end, when they are taken block by block."""
    starts, blocks = offsets([space.size for space in spaces]), dict[str, list[Ints]]()
    for space, start in zip(spaces, starts, strict=False):
        for block, own in space.slices.items():
            blocks.setdefault(block, []).append(start + as_indices(own))
    return np.concatenate([run for runs in blocks.values() for run in runs])


def join(old: Inputs, new: Inputs) -> tuple[Vector, Ints, Model, Floats | None]:
    """Return all observations, where each stands among the old and then the new, their errors and their offset."""
    a, b = old.given, new.given
    found = b.obs.space.locate(a.obs.space, "the new observations", "the stored ones")
    if len(repeated := np.flatnonzero(found >= 0)):
        raise InputError(
            f"The store already has {counted(len(repeated), 'label')} of the new observations: "
            f"{b.obs.space.quote(repeated)}\nLeave them out, so that none is counted twice."
        )
    if a.offset is not None and b.offset is None:
        raise InputError(
            "The stored observations have an offset, so the new ones need one too. Pass offset=0 for none."
        )
    blocks = dict(a.obs.space.blocks)
    for block, index in b.obs.space.blocks.items():
        blocks[block] = _appended(blocks[block], index) if block in blocks else index
    order, offset = _order([a.obs.space, b.obs.space]), None
    if b.offset is not None:
        offset = np.append(np.zeros(len(a.obs)) if a.offset is None else a.offset, b.offset)[order]
    obs = Vector(np.append(a.obs.values, b.obs.values)[order], Space(blocks))
    return obs, order, _errors(old, new, order), offset


def _appended(old: pd.Index, new: pd.Index) -> pd.Index:
    if not len(old) or not len(new):
        return old if len(old) else new
    for name in old.names:
        before, after = (index[:1].get_level_values(name) for index in (old, new))
        if len({"f" if kind in "fiu" else kind for kind in (before.dtype.kind, after.dtype.kind)}) > 1:
            raise InputError(
                f"The level {name!r} holds {before.dtype} in the store but {after.dtype} in the new observations, so "
                "repeats could go unseen. Convert the new labels."
            )
    return old.append(respelled(new, old))


def _errors(old: Inputs, new: Inputs, order: Ints) -> Model:
    """Plain stds become one array, so that the store does not grow a model for each append."""
    if all(isinstance(each.obs_cov.matrix, Diagonal) for each in (old, new)):
        variances = np.concatenate([each.given.spread(each.obs_cov.matrix.diagonal(), 1.0) for each in (old, new)])
        if np.array_equal(np.sqrt(variances) ** 2, variances):
            return Independent().with_std(np.sqrt(variances)[order])
    earlier = old.given.obs_cov
    models, spaces = (
        (earlier.models, earlier.spaces) if isinstance(earlier, Joined) else ((earlier,), (old.given.obs.space,))
    )
    return Joined((*models, new.given.obs_cov), (*spaces, new.given.obs.space))
