"""The ways in which a run file gives its problem. Each is first a draft, and then a problem in a store."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pandas.util import hash_pandas_object

from fipsdask.api import Operator, Problem, open_problem
from fipsdask.building import assembly, imi, matrices, regression
from fipsdask.building.built import Built
from fipsdask.building.ingest import VERSION, ingest
from fipsdask.building.stamps import stamps_below
from fipsdask.building.survey import Survey, survey
from fipsdask.config.schema import RunFile
from fipsdask.config.text import within
from fipsdask.model.matrices import arrange
from fipsdask.store.arrays import StoredArray, digest
from fipsdask.store.forward import StoredForward, write_forward
from fipsdask.store.manifest import checksum
from fipsdask.store.parts import read_parts, writing_part


@dataclass(frozen=True)
class Source:
    draft: Built  # enough to check and plan a run
    store: Callable[[Path], Built] | None  # writes the problem in a store, unless it comes from one


def open_source(settings: RunFile) -> Source:
    if settings.problem is not None:
        problem = open_problem(settings.problem)
        missing = len(problem.left_out)
        return Source(Built(problem, {("observations", "the value is NaN"): missing} if missing else {}), None)
    if settings.footprints:
        found = survey(settings)
        return Source(assembly.draft(found), partial(_store_footprints, found))
    workdir = settings.workdir or settings.output
    with within(settings.source):
        if settings.imi is not None:
            built = imi.with_emissions(imi.build(settings.imi, workdir), settings)
        elif settings.matrices is not None:
            built = matrices.build(settings.matrices, workdir)
        else:
            assert settings.regression is not None
            built = regression.build(settings.regression)
    section = getattr(settings, settings.source)
    about = [stamps_below(section.inputs), getattr(section, "forward", None)]
    return Source(built, partial(_store_assembled, built, about))


def _store_footprints(found: Survey, store: Path) -> Built:
    built = assembly.assemble(found, ingest(found, store), store)
    built.problem.to_zarr(store, overwrite=True)
    return built


def _store_assembled(built: Built, about: list[object], store: Path) -> Built:
    """Copy H unless the store holds it from the same files, for the same labels."""
    problem, given = built.problem, built.problem.given
    indexes = problem.obs.space.index, problem.prior.space.index
    labels = [[list(index.names), digest(hash_pandas_object(index).to_numpy())] for index in indexes]
    key = checksum([VERSION, about, labels])
    content = next((part.content for part in read_parts(store) if part.content.get("key") == key), None)
    if content is None:
        with writing_part(store) as writer:
            entry, rows = write_forward(writer, problem, may_refer=False)
            writer.content.update(key=key, blocks=entry["blocks"], rows=writer.array("rows", rows))
        content = writer.content
    rows = given.spread(StoredArray(store, content["rows"]).load())
    matrix = arrange(StoredForward(store, content["blocks"], len(problem.prior), is_shared=True), rows)
    forward = Operator(matrix, given.obs.space, problem.prior.space)
    stored = Problem(problem.prior, given.prior_cov, given.obs, given.obs_cov, forward, given.offset)
    stored.to_zarr(store, overwrite=True)
    return replace(built, problem=stored)
