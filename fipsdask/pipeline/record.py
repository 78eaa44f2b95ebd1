"""What the last run on an output was given, and what it left: enough to tell that nothing has changed."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

import fipsdask
from fipsdask.errors import InputError
from fipsdask.readers.paths import expand, precisions_of, stamps_below
from fipsdask.runtime.files import write_whole
from fipsdask.runtime.places import Store
from fipsdask.runtime.sharing import shared
from fipsdask.store.manifest import Reader, checksum
from fipsdask.study.objects import digest_of_problem
from fipsdask.study.settings.schema import Settings
from fipsdask.study.settings.values import InMemory, spelled_out

FILE = "run.json"


class Record(BaseModel):
    inputs: str = ""
    method: str = "auto"  # which a resumed run keeps, since another would give other draws
    results: str = ""  # empty until they are published

    @classmethod
    def read(cls, path: Store) -> Record:
        with suppress(OSError, ValidationError):
            return cls.model_validate_json(path.read_bytes())
        return cls()

    def write(self, path: Store) -> None:
        write_whole(path, self.model_dump_json())


def of_inputs(settings: Settings) -> str:
    """Return a checksum of all that a result depends on. Take it before reading, so that no change is missed."""
    elsewhere = settings.model_copy(update={"cluster": None, "workdir": None, "scenarios": {}})
    found: list[object] = [fipsdask.__version__, spelled_out(elsewhere)]
    if settings.scenarios:
        found.append([[*of_scenarios(settings).items()], repr(settings.scenarios)])
    if isinstance(settings.problem, InMemory):
        found.append(digest_of_problem(settings.problem.data))
    elif settings.problem is not None:
        found.append(Reader.open(settings.problem, "problem").content)
    if settings.matrices is not None:  # Zarr 2 keeps its metadata in hidden files, which patterns pass over
        found.append(stamps_below(settings.matrices.inputs))
    for pattern in sorted(elsewhere.inputs - {settings.problem}):
        with suppress(InputError):  # which the reader words better
            found.append(_stamps(pattern))
    return checksum(found)


def of_scenarios(settings: Settings) -> dict[str, str]:
    """Return the same for each scenario."""
    return {name: of_inputs(own.settings) for name, own in settings.scenarios.items()}


@shared(lambda pattern: pattern)
def _stamps(pattern: Path) -> object:
    paths = expand(pattern)
    return stamps_below([*paths, *(precisions_of(path) for path in paths if path.suffix == ".C")])


def of_results(files: Iterable[Path]) -> str:
    statuses = {str(file): file.stat() for file in files if file.is_file()}
    return checksum({name: [status.st_size, status.st_mtime_ns] for name, status in statuses.items()})
