"""What a study and a run both do with scenarios: name them in faults, and read their footprints together."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from fipsdask.errors import FipsdaskError
from fipsdask.runtime.places import Store
from fipsdask.study import objects
from fipsdask.study.footprints.signals import with_regions
from fipsdask.study.footprints.together import read_together
from fipsdask.study.settings.output import OWN
from fipsdask.study.settings.schema import Settings
from fipsdask.study.sources import Source

FOLDER = "scenarios"  # of their tables in the output, and of what a run keeps for each


def folder_of(name: str | None, main: Store) -> Store:
    """Return where a scenario keeps what the main problem, which has no name, keeps in `main`."""
    return main if name is None else main / FOLDER / name


@contextmanager
def named(settings: Settings) -> Iterator[None]:
    """Let faults name their scenario, if they have one, and its objects by their keys."""
    try:
        with objects.named(settings):
            yield
    except FipsdaskError as error:
        if settings.scenario is not None:
            error.args = (f"In [scenarios.{settings.scenario}]: {error}",)
        raise


def read_footprints(sources: Iterable[Source], store: Store) -> None:
    """Read into a store the footprints of the main problem, which comes first, and of some scenarios.

    It must run in a `sharing` block, as must all that assembles their problems later.
    """
    surveys = []
    for survey in filter(None, (source.survey for source in sources)):
        with named(survey.settings):
            surveys.append(with_regions(survey, folder_of(survey.settings.scenario, store.parent / OWN) / "signals"))
    read_together(surveys, store)
