"""Put two sets of observations of one state together."""

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, inverse_order
from fipsdask.model.covariances.continuation import continued
from fipsdask.model.covariances.covariance import CovarianceModel
from fipsdask.model.covariances.student import Tails
from fipsdask.model.covariances.terms import NOTHING, Joined, assemble, block_order, moved, split
from fipsdask.model.inputs import Given, Inputs
from fipsdask.model.labels import counted, respelled
from fipsdask.model.space import Space
from fipsdask.model.vector import Vector


def join(old: Inputs, new: Inputs) -> tuple[Vector, Ints, CovarianceModel, Floats | None]:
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
    order, offset = block_order([a.obs.space, b.obs.space]), None
    if b.offset is not None:
        offset = np.append(np.zeros(len(a.obs)) if a.offset is None else a.offset, b.offset)[order]
    obs = Vector(np.append(a.obs.values, b.obs.values)[order], Space(blocks))
    errors, df = (
        _errors(a, b, order, obs.space),
        np.concatenate([own.obs_cov.freedoms(own.obs.space) for own in (a, b)]),
    )
    return obs, order, Tails(errors, df[order]) if np.isfinite(df).any() else errors, offset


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


def _errors(old: Given, new: Given, order: Ints, space: Space) -> CovarianceModel:
    """Return one model of all the errors, so that they are correlated across appends as they are within one."""
    (before, earlier), (after, later) = (split(each.obs_cov, each.obs.space) for each in (old, new))
    old_places, new_places = np.split(inverse_order(order), [len(old.obs)])
    terms = continued(moved(before, old_places), moved(after, new_places), space)
    if earlier is None and later is None:
        return assemble(terms, None, space)
    if not isinstance(earlier, Joined):
        earlier = Joined((earlier or NOTHING,), (old.obs.space,))
    return assemble(terms, Joined((*earlier.models, later or NOTHING), (*earlier.spaces, new.obs.space)), space)
