"""A covariance model as a sum of plain terms, each a correlation with its stds on some labels, and back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints, as_indices, as_run, inverse_order, offsets, spans
from fipsdask.linalg.covariances import composites
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal
from fipsdask.model.covariances.blockwise import PerBlock, Subset
from fipsdask.model.covariances.correlation import Correlation, Independent, is_white
from fipsdask.model.covariances.covariance import Covariance, CovarianceModel, Inferred, Role, ScaledModel, SumModel
from fipsdask.model.covariances.student import StudentT, Tails
from fipsdask.model.space import Space
from fipsdask.model.unknown import Unknown
from fipsdask.model.vector import per_label, within_blocks

NOTHING = Independent().with_std(0.0)


@dataclass(frozen=True, eq=False)
class Joined(CovarianceModel):
    """A model on each of several spaces, with no correlation between them, on the labels of all."""

    models: tuple[CovarianceModel, ...]
    spaces: tuple[Space, ...]

    def structure(self, space: Space, role: Role) -> CovarianceMatrix:
        order = block_order(self.spaces)
        used = np.ones(len(order), bool) if role.used is None else role.used[inverse_order(order)]
        runs = spans(offsets([own.size for own in self.spaces]))
        parts = zip(self.models, self.spaces, runs, strict=True)
        whole = composites.block_diagonal(
            [model.structure(own, replace(role, used=used[run])) for model, own, run in parts]
        )
        return whole if isinstance(as_run(order), slice) else composites.submatrix(whole, order)


def block_order(spaces: Sequence[Space]) -> Ints:
    """Return where each label stands in the spaces laid end to end, when they are taken block by block."""
    starts, blocks = offsets([space.size for space in spaces]), dict[str, list[Ints]]()
    for space, start in zip(spaces, starts, strict=False):
        for block, own in space.slices.items():
            blocks.setdefault(block, []).append(start + as_indices(own))
    return np.concatenate([run for runs in blocks.values() for run in runs])


@dataclass(frozen=True, eq=False)
class Term:
    """A correlation on some labels of one block, with their stds, which any `unknowns` multiply."""

    correlation: Correlation
    block: str
    rows: Ints  # positions in the whole space
    std: Floats
    unknowns: tuple[Unknown, ...] = ()

    @property
    def unknown_names(self) -> tuple[str, ...]:
        return tuple(sorted(unknown.name for unknown in self.unknowns))


def moved(terms: Sequence[Term], places: Ints) -> list[Term]:
    """Return terms with the label at each position moved to `places`, or dropped where that is -1."""
    kept = ((term, places[term.rows] >= 0) for term in terms)
    return [replace(term, rows=places[term.rows[own]], std=term.std[own]) for term, own in kept if own.any()]


def split(model: CovarianceModel, space: Space) -> tuple[list[Term], CovarianceModel | None]:
    """Return a model's terms on a space, and the rest of it: explicit matrices, which know only their own labels."""
    match model:
        case Correlation():
            blocks = ((block, as_indices(own)) for block, own in space.slices.items())
            return [Term(model, block, rows, np.ones(len(rows))) for block, rows in blocks if len(rows)], None
        case StudentT() | Tails():  # the terms are those of the scales
            return split(model.model, space)
        case ScaledModel(std=float(0.0)):
            return [], None
        case ScaledModel():
            terms, rest = split(model.model, space)
            std = per_label(within_blocks(model.std, space), space, "the std")
            return [replace(t, std=t.std * std[t.rows]) for t in terms], rest and replace(model, model=rest)
        case Inferred():
            terms, rest = split(model.model, space)
            terms = [replace(term, unknowns=(*term.unknowns, model.unknown)) for term in terms]
            return terms, rest and replace(model, model=rest)
        case SumModel():
            parts = [split(part, space) for part in model.terms]
            return [term for terms, _ in parts for term in terms], _sum([rest for _, rest in parts if rest])
        case PerBlock():
            pieces = [(model.models[b], space.only(b), as_indices(own)) for b, own in space.slices.items()]
            terms, rests = _split_each(pieces)
            return terms, PerBlock(dict(zip(space.blocks, rests, strict=True))) if rests else None
        case Joined():
            places = np.split(inverse_order(block_order(model.spaces)), offsets([*map(len, model.spaces)])[1:-1])
            terms, rests = _split_each(list(zip(model.models, model.spaces, places, strict=True)))
            return terms, Joined(rests, model.spaces) if rests else None
        case Subset():
            terms, rest = split(model.model, model.space)
            return moved(terms, np.where(model.used, np.cumsum(model.used) - 1, -1)), rest and replace(
                model, model=rest
            )
        case Covariance(model=CovarianceModel() as recipe):
            terms, rest = split(recipe, model.space)
            located = model.space.locate(space, "the covariance", "the observations")
            return moved(terms, located), rest and rest.build(model.space)
        case Covariance(matrix=Diagonal()):
            variances = model.structure(space, Role("the covariance", "the observations")).diagonal()
            if np.array_equal(np.sqrt(variances) ** 2, variances):
                return split(Independent().with_std(np.sqrt(variances)), space)
    return [], model


def _split_each(
    pieces: Sequence[tuple[CovarianceModel, Space, Ints]],
) -> tuple[list[Term], tuple[CovarianceModel, ...]]:
    """Return the terms of models on parts of a space, and the rest of each if any has one."""
    terms, rests = [], []
    for model, space, places in pieces:
        own, rest = split(model, space)
        terms += moved(own, places)
        rests.append(rest)
    return terms, tuple(rest or NOTHING for rest in rests) if any(rests) else ()


def assemble(terms: Sequence[Term], rest: CovarianceModel | None, space: Space) -> CovarianceModel:
    """Return the model that `split` takes apart into these."""
    if not terms:
        return rest or NOTHING
    models = {block: _on_block([t for t in terms if t.block == block], space, block) for block in space.blocks}
    whole = PerBlock(models) if len(models) > 1 else models[terms[0].block]
    return whole if rest is None else SumModel((whole, rest))


def _on_block(terms: Sequence[Term], space: Space, block: str) -> CovarianceModel:
    """Cut a block where terms end and no correlation crosses, so that none is padded over all of it."""
    if not terms:
        return NOTHING
    own = space.slices[block]
    starts, stops = np.array([(term.rows.min(), term.rows.max() + 1) for term in terms]).T
    tying = np.array([not is_white(term.correlation) for term in terms])
    edges = np.unique([own.start, *starts, *stops, own.stop])
    runs = spans(np.array([edge for edge in edges if not (tying & (starts < edge) & (edge < stops)).any()]))
    overlapping = [np.flatnonzero((starts < run.stop) & (stops > run.start)) for run in runs]
    models = [_on_run([terms[k] for k in used.tolist()], run) for used, run in zip(overlapping, runs, strict=True)]
    if len(runs) == 1:
        return models[0]
    spaces = (Space({block: space[block][run.start - own.start : run.stop - own.start]}) for run in runs)
    return Joined(tuple(models), tuple(spaces))


def _on_run(terms: Sequence[Term], run: slice) -> CovarianceModel:
    """Terms that share Unknowns are summed first, since solvers are quicker for one factor on a whole covariance."""
    sums = []
    for names in dict.fromkeys(term.unknown_names for term in terms):
        alike = [term for term in terms if term.unknown_names == names]
        model = _sum([_padded(term, run) for term in alike]) or NOTHING
        for unknown in alike[0].unknowns:
            model = Inferred(model, unknown)
        sums.append(model)
    return _sum(sums) or NOTHING


def _padded(term: Term, run: slice) -> CovarianceModel:
    std, inside = np.zeros(run.stop - run.start), (term.rows >= run.start) & (term.rows < run.stop)
    std[term.rows[inside] - run.start] = term.std[inside]
    return ScaledModel(term.correlation, float(std[0]) if (std == std[0]).all() else std)


def _sum(models: Sequence[CovarianceModel]) -> CovarianceModel | None:
    return SumModel(tuple(models)) if len(models) > 1 else next(iter(models), None)
