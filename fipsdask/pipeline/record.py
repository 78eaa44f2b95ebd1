"""What the last run on an output was given, and what it left: enough to tell that nothing has changed."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

import fipsdask
from fipsdask.errors import InputError
from fipsdask.readers.paths import expand, precisions_of, stamps_below
from fipsdask.runtime.files import replacing
from fipsdask.store.manifest import Reader, checksum
from fipsdask.study.objects import digest_of_problem
from fipsdask.study.settings.schema import RunFile
from fipsdask.study.settings.values import InMemory

FILE = "run.json"


class Record(BaseModel):
    inputs: str = ""
    method: str = "auto"  # which a resumed run keeps, since another would give other draws
    results: str = ""  # empty until they are published

    @classmethod
    def read(cls, path: Path) -> Record:
        with suppress(OSError, ValidationError):
            return cls.model_validate_json(path.read_bytes())
        return cls()

    def write(self, path: Path) -> None:
        with replacing(path) as draft:
            draft.write_text(self.model_dump_json())


def of_inputs(settings: RunFile) -> str:
    """Return a checksum of all that a result depends on. Take it before reading, so that no change is missed."""
    elsewhere = settings.model_copy(update={"cluster": None, "workdir": None})
    found: list[object] = [fipsdask.__version__, _spelled_out(elsewhere)]
    if isinstance(settings.problem, InMemory):
        found.append(digest_of_problem(settings.problem.data))
    elif settings.problem is not None:
        found.append(Reader.open(settings.problem, "problem").content)
    if settings.matrices is not None:  # Zarr 2 keeps its metadata in hidden files, which patterns pass over
        found.append(stamps_below(settings.matrices.inputs))
    for pattern in sorted(settings.inputs - {settings.problem}):
        with suppress(InputError):  # which the reader words better
            paths = expand(pattern)
            found.append(stamps_below([*paths, *(precisions_of(path) for path in paths if path.suffix == ".C")]))
    return checksum(found)


def _spelled_out(value: object) -> object:
    """Return each key's value, and whether it was given: one that was left out can be taken from a user's files."""
    if isinstance(value, BaseModel):
        return [[key, key in value.model_fields_set, _spelled_out(own)] for key, own in value]
    if isinstance(value, dict):
        return [[key, _spelled_out(own)] for key, own in value.items()]
    return list(map(_spelled_out, value)) if isinstance(value, list) else repr(value)


def of_results(files: Iterable[Path]) -> str:
    statuses = {str(file): file.stat() for file in files if file.is_file()}
    return checksum({name: [status.st_size, status.st_mtime_ns] for name, status in statuses.items()})
