"""Arrays of a long stage, kept so that a solve which was interrupted does not compute them again."""

import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any
from uuid import uuid4

import numpy as np

from fipsdask.store.arrays import digest


@dataclass(frozen=True)
class Memo:
    folder: Path | None = None  # without one, nothing is kept

    @classmethod
    def start(cls, folder: Path, key: str) -> Memo:
        """Return the memo of the work that `key` describes, in place of any other in the folder."""
        for other in folder.glob("*"):
            if other.name != key:
                shutil.rmtree(other, ignore_errors=True)
        (folder / key).mkdir(parents=True, exist_ok=True)
        return cls(folder / key)

    def keep_only(self, names: Iterable[str]) -> None:
        if self.folder is not None:
            for path in set(self.folder.glob("*")) - {self.folder / name for name in names}:
                path.unlink(missing_ok=True)

    def get[T](self, name: str, compute: Callable[[], T]) -> T:
        """Return the array of this name if it is kept and whole. Otherwise compute it, and keep it if it is one."""
        if self.folder is None:
            return compute()
        with suppress(OSError, ValueError, EOFError, SyntaxError, TokenError), (self.folder / name).open("rb") as file:
            kept: Any = np.load(file)
            if file.read() == _seal(kept):
                return kept
        if isinstance(values := compute(), np.ndarray):
            with suppress(FileNotFoundError):  # a later solve, or the user, has removed the folder
                _write(self.folder / name, values)
        return values


FORGETFUL = Memo()


def _write(path: Path, values: np.ndarray) -> None:
    with (draft := path.with_name(uuid4().hex)).open("wb") as file:
        np.save(file, values)
        file.write(_seal(values))
    draft.replace(path)


def _seal(values: np.ndarray) -> bytes:
    return f"{values.dtype.str}{values.shape}{digest(values)}".encode()
