"""Read footprints for several scenarios at once: a file is opened once, and summed for each recipe that lacks it."""

from collections.abc import Hashable, Iterable

from fipsdask.runtime.places import Store
from fipsdask.study.footprints.ingest import FileToRead, FootprintReader, files_to_read, held_and_new, write_parts
from fipsdask.study.footprints.survey import Survey


def read_together(surveys: Iterable[Survey], store: Store) -> None:
    """Put into the store all the rows that the surveys need. Their automatic regions must have been chosen."""
    by_grid: dict[Hashable, list[Survey]] = {}
    for survey in surveys:
        by_grid.setdefault(survey.recipe.sectors[0].grid.key, []).append(survey)
    for alike in by_grid.values():
        _read(alike, store)


def _read(surveys: Iterable[Survey], store: Store) -> None:
    readers: dict[Hashable, FootprintReader] = {}
    lacking: dict[FileToRead, set[Hashable]] = {}  # the readers that lack each file
    sources: dict[FileToRead, int] = {}
    for survey in surveys:
        own = {_identity(reader): reader for reader in map(FootprintReader.of, survey.of_each_gas())}
        readers, names, jobs = readers | own, list(own), files_to_read(survey)
        for number, which in held_and_new(list(own.values()), jobs, store)[1].items():
            lacking.setdefault(jobs[number], set()).update(names[k] for k in which)
            sources.setdefault(jobs[number], survey.sources[number])
    new = [
        (job, sources[job], tuple(k for k, name in enumerate(readers) if name in wanting))
        for job, wanting in lacking.items()
    ]
    # Files that the same readers lack come together, so that they fill whole parts.
    write_parts(sorted(new, key=lambda each: each[1:]), list(readers.values()), store)


def _identity(reader: FootprintReader) -> Hashable:
    """Return what readers share if they give the same rows. Scenarios share the inventories that they do not change."""
    recipe, edges = reader.recipe, reader.baselines and reader.baselines.token
    inventories = tuple(sector.inventory for sector in recipe.sectors)
    return repr(recipe.layout), inventories, recipe.period, edges, reader.obs_units, reader.gas, *reader.radii
