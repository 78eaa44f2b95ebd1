"""Copy an assembled H into parts of the store, unless the store holds it from the same files."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from pandas.util import hash_pandas_object

from fipsdask.linalg.arrays import Ints, cut
from fipsdask.model.operators.arranged import arrange
from fipsdask.model.operators.operator import Operator
from fipsdask.problem import Problem
from fipsdask.readers.imi_run.orbits import Orbits
from fipsdask.runtime.graphs import map_tasks
from fipsdask.runtime.places import Store
from fipsdask.store.arrays import Entry, StoredArray, digest
from fipsdask.store.forward import StoredForward, write_block, write_forward
from fipsdask.store.manifest import arrays_in, checksum
from fipsdask.store.parts import read_parts, writing_part
from fipsdask.study.built import Built
from fipsdask.study.footprints.ingest import VERSION


def store_assembled(built: Built, about: object, store: Store) -> Built:
    """`about` changes if the files do."""
    problem, given = built.problem, built.problem.given
    held = {part.content.get("key"): part.content for part in read_parts(store)}
    rows: Ints
    if isinstance(source := problem.row_pass.source, Orbits):
        blocks, rows = _by_orbit(problem, source, held, store), np.arange(len(problem.obs))
    else:
        blocks, rows = _whole(problem, about, held, store)
    matrix = arrange(StoredForward(store, blocks, len(problem.prior), is_shared=True), given.spread(rows))
    forward = Operator(matrix, given.obs.space, problem.prior.space)
    stored = Problem(problem.prior, given.prior_cov, given.obs, given.obs_cov, forward, given.offset)
    parts = frozenset(entry["array"].partition("/")[0] for entry in arrays_in(blocks))
    return replace(built, problem=stored, parts=parts)


def bytes_to_copy(problem: Problem, about: Callable[[], object], store: Store) -> float:
    """Return about how much of H the store lacks."""
    held, source = {part.content.get("key") for part in read_parts(store)}, problem.row_pass.source
    if not isinstance(source, Orbits):
        return 0.0 if held and _key(problem, about()) in held else source.weight.nbytes
    new = sum(len(rows) for key, rows in _orbit_rows(problem, source).items() if key not in held)
    return source.weight.nbytes * new / max(source.shape[0], 1)


def _key(problem: Problem, about: object) -> str:
    indexes = problem.obs.space.index, problem.prior.space.index
    labels = [[list(index.names), digest(hash_pandas_object(index).to_numpy())] for index in indexes]
    return checksum([VERSION, about, labels])


def _whole(problem: Problem, about: object, held: dict[object, Entry], store: Store) -> tuple[list[Entry], Ints]:
    if (content := held.get(key := _key(problem, about))) is None:
        with writing_part(store) as writer:
            entry, rows = write_forward(writer, problem, may_refer=False)
            writer.content.update(key=key, blocks=entry["blocks"], rows=writer.array("rows", rows))
        content = writer.content
    return content["blocks"], StoredArray(store, content["rows"]).load()


def _orbit_rows(problem: Problem, orbits: Orbits) -> dict[str, Ints]:
    """Return the rows that are used of each file, by the key of its part."""
    used = np.arange(orbits.shape[0]) if problem.given.kept is None else problem.given.kept
    runs = zip(orbits.keys, orbits.edges, np.split(used, np.searchsorted(used, orbits.edges[1:-1])), strict=False)
    return {checksum([VERSION, key, digest(rows - start)]): rows for key, start, rows in runs if len(rows)}


def _by_orbit(problem: Problem, orbits: Orbits, held: dict[object, Entry], store: Store) -> list[Entry]:
    """Give each file a part, so that new orbits leave the blocks of the others, and their checkpoints, as they are."""
    wanted = _orbit_rows(problem, orbits)
    new = [(key, rows) for key, rows in wanted.items() if key not in held]
    held = held | {content["key"]: content for content in map_tasks("read orbits", _write_orbit, new, orbits, store)}
    return [block for key in wanted for block in held[key]["blocks"]]


def _write_orbit(task: tuple[str, Ints], orbits: Orbits, store: Store) -> Entry:
    (key, rows), memo = task, dict[int, object]()
    with writing_part(store) as writer:
        blocks = (orbits.read(rows[some], memo).compact() for some in cut(len(rows), orbits.block_height))
        writer.content.update(key=key, blocks=[write_block(writer, k, block) for k, block in enumerate(blocks)])
    return writer.content
