"""The prior of a state as a recipe, which also covers labels that the state does not have yet."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.model import labels
from fipsdask.model.covariances.blockwise import Lognormal, PerBlock, Unbounded
from fipsdask.model.covariances.bounded import Bounded
from fipsdask.model.covariances.covariance import Covariance, CovarianceModel, Inferred, Role, ScaledModel, SumModel
from fipsdask.model.inputs import Inputs
from fipsdask.model.space import BLOCK, Space
from fipsdask.model.vector import Vector, per_label, require, within_blocks

Wrapper = ScaledModel | Inferred | Lognormal | Bounded  # of one `model`


@dataclass(frozen=True, eq=False)
class Population:
    """The prior of the elements of some draws."""

    mean: Vector
    extended: Mapping[str, CovarianceModel] = field(
        default_factory=dict
    )  # the models of blocks that have gained labels

    def with_labels(self, inputs: Inputs, new: Vector, std: Any) -> Population:
        """Return the population in which each block has its old labels, and then those of `new`."""
        if not isinstance(new, Vector):
            raise TypeError(f"extend takes the new labels' prior mean as a Vector, not {type(new).__name__}.")
        require(np.isfinite(new.values), new.values, new.space, "the prior of the new labels", "finite")
        if len(seen := np.flatnonzero(new.space.locate(self.mean.space, "the new labels", "the draws") >= 0)):
            raise InputError(
                f"The draws already have {labels.counted(len(seen), 'label')} of those given: "
                f"{new.space.quote(seen)}\nGive only new ones."
            )
        # Else a place that differs by rounding would be another place to the prior.
        spelled = {block: labels.respelled(index, self.mean.space[block]) for block, index in new.space.blocks.items()}
        new = Vector(new.values, Space(spelled))
        stds = _by_block(std, new.space)
        means, models = {block: self.mean[block] for block in self.mean.space.blocks}, dict(self.extended)
        for block in new.space.blocks:
            old = self.mean.space[block]
            means[block] = _appended(means[block], new[block])
            model = models.get(block) or _of_block(inputs.given.prior_cov, inputs.prior.space, block)
            if isinstance(model, Lognormal):
                own = new[block].to_numpy()
                require(own > 0, own, new.space.only(block), "the prior of a Lognormal block", "above zero")
            models[block] = _covering(model, block, old, new.space[block], stds.get(block))
        return Population(Vector.concat(Vector.from_series(mean, block) for block, mean in means.items()), models)

    def structure(self, block: str) -> CovarianceMatrix:
        """Return the covariance of a block that has gained labels."""
        role = Role("the prior covariance", f"the extended block {block!r}")
        return self.extended[block].structure(self.mean.space.only(block), role)


def _by_block(std: Any, space: Space) -> dict[str, pd.Series]:
    """Return `std=` for each block that it covers."""
    if std is None:
        return {}
    if isinstance(std, Mapping):
        return {block: _by_block(own, space.only(block))[block] for block, own in std.items()}
    values = Vector(per_label(std, space, "std", "the prior of the new labels"), space)
    return {block: values[block] for block in space.blocks}


def _appended(old: pd.Series, new: pd.Series) -> pd.Series:
    return pd.concat([old, new]) if len(new) else old


def _of_block(model: CovarianceModel, space: Space, block: str) -> CovarianceModel:
    """Return what a model on `space` says of one block, with each std a number or a Series on the block's levels."""
    match model:
        case Unbounded():
            raise InputError(
                f"Block {block!r} has a flat prior, which is improper, so new labels cannot be drawn from it. "
                "Give it a std, which may be an Unknown."
            )
        case Covariance(model=CovarianceModel() as recipe):
            return _of_block(recipe, model.space, block)
        case Covariance():
            raise InputError(
                f"The prior covariance of block {block!r} is an explicit matrix, which says nothing of new labels. "
                "Describe it with a model, or solve with the new labels in the state."
            )
        case PerBlock():
            return _of_block(model.models[block], space.only(block), block)
        case Bounded() if not all(map(_is_by_label, (model.lower, model.upper))):
            lower, upper = (Vector(row, space)[block] for row in model.bounds_on(space))
            model = replace(model, lower=_plainest(lower), upper=_plainest(upper))
        case ScaledModel(std=std) if not _is_by_label(std):
            own = Vector(per_label(within_blocks(std, space), space, "the std"), space)[block]
            model = replace(model, std=_plainest(own))
    return _map_parts(model, lambda part: _of_block(part, space, block))


def _is_by_label(given: Any) -> bool:
    """Return whether stds or bounds serve any labels of a block, as a number or a Series on its levels does."""
    return BLOCK not in given.index.names if isinstance(given, pd.Series) else isinstance(given, float | None)


def _plainest(values: pd.Series) -> float | pd.Series:
    return float(values.iloc[0]) if values.nunique() == 1 else values


def _covering(
    model: CovarianceModel, block: str, old: pd.Index, new: pd.Index, std: pd.Series | None
) -> CovarianceModel:
    """Return a block's model with stds for new labels: `std` continues those that vary by label, or the only one."""
    terms = list(_scaled_terms(model))
    tables = [term for term in terms if isinstance(term.std, pd.Series)]
    lacking = [term for term in tables if (labels.locate(new, Space({block: term.std.index})[block]) < 0).any()]
    if std is None and not lacking:
        return model
    if std is None:
        raise InputError(
            f"The stds of block {block!r} vary by label, so the new labels need theirs: "
            f"{labels.quote(new, np.arange(len(new)), block)}\nPass std=."
        )
    if len(meant := lacking or tables or terms) != 1:
        raise InputError(
            f"std= continues one of the stds in the prior of block {block!r}, but there are {len(meant)} that it could "
            "mean. Leave it out, and give the prior each std as a number or a Series that has the new labels too."
        )
    before = pd.Series(per_label(meant[0].std, Space({block: old}), "the std"), old)

    def continued(part: CovarianceModel) -> CovarianceModel:
        return replace(meant[0], std=_appended(before, std)) if part is meant[0] else _map_parts(part, continued)

    return continued(model)


def _scaled_terms(model: CovarianceModel) -> Iterator[ScaledModel]:
    if isinstance(model, ScaledModel):
        yield model
    for part in model.terms if isinstance(model, SumModel) else [model.model] if isinstance(model, Wrapper) else []:
        yield from _scaled_terms(part)


def _map_parts(model: CovarianceModel, change: Callable[[CovarianceModel], CovarianceModel]) -> CovarianceModel:
    if isinstance(model, SumModel):
        return SumModel(tuple(map(change, model.terms)))
    return replace(model, model=change(model.model)) if isinstance(model, Wrapper) else model
