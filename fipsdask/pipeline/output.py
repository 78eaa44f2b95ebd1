"""The output folder, which may hold users' files too. A ledger says which files in it are ours to replace."""

import logging
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from hashlib import file_digest
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fipsdask.errors import InputError, StoreError, StoreExistsError
from fipsdask.pipeline.switching import settle, switch
from fipsdask.posterior.posterior import Posterior
from fipsdask.readers.paths import as_path, is_within
from fipsdask.runtime.places import Store
from fipsdask.store.manifest import ROOT_FILE, adopting, check_free, flush
from fipsdask.study.scenarios import folder_of
from fipsdask.study.settings.output import OWN

logger = logging.getLogger(__name__)

LEDGER = ".fipsdask-tables.json"
DIGESTS = TypeAdapter(dict[str, str])  # of each file as it was written, by name
REPORT, POSTERIOR, PROBLEM = "report.html", "posterior.zarr", "problem.zarr"
DRAFTS = ".fipsdask-drafts"

type Files = Mapping[str, Callable[[Path], Any]]
"""What writes each file, by its name within the output folder. They are written in this order."""


def basis_file(sector: str) -> str:
    """Return the name of the map of a sector's automatic regions."""
    return f"basis_{sector}.nc"


@dataclass(frozen=True)
class Output(ABC):
    """Where a run's results go."""

    folder: Store
    inputs: Collection[Path]
    scenario: str | None = None  # whose tables are meant. It has no other files

    @property
    def posterior(self) -> Store:
        return self.folder / POSTERIOR

    @property
    def own(self) -> Store:
        """The folder of the lock, and of what else runs keep for themselves."""
        return self.folder / OWN

    @property
    def problem(self) -> Store:
        """The store of a problem that is built from files."""
        return self.folder / PROBLEM

    def table(self, name: str) -> Store:
        return folder_of(self.scenario, self.folder) / f"{name}.csv"

    @abstractmethod
    def check(self, tables: Iterable[str], others: Iterable[str] = (REPORT,)) -> None:
        """Refuse to go on if these tables and other files would replace anything but earlier results."""

    @abstractmethod
    def publish(self, posterior: Posterior, files: Files, confirm: Callable[[], None] = lambda: None) -> None:
        """Replace the earlier results, all at one instant."""

    @abstractmethod
    def recover(self) -> None:
        """Clear up after a run that was killed while it published."""

    @abstractmethod
    def results(self) -> list[Path]:
        """Return every file that the last run published, and the manifest of the H that its posterior refers to."""

    @abstractmethod
    def read_tables[T](self, read: Callable[[Path], T]) -> dict[str, T]:
        """Return what `read` makes of each published table, by the name of its file."""

    def _targets(self, tables: Iterable[str], others: Iterable[str]) -> list[Store]:
        """Return the files of these names, if neither they nor the posterior would change an input."""
        files = [*map(self.table, tables), *(self.folder / name for name in others if self.scenario is None)]
        for target, source in product([self.posterior, *files], self.inputs):
            if is_within(target, source) or is_within(source, target):
                raise InputError(f"Writing {target} would change the input {source}. Choose another output.")
        check_free(self.posterior, "posterior", overwrite=True)
        return files

    def _is_ours_to_remove(self, file: Path, digest: str) -> bool:
        """Return whether a result of an earlier run is there, and still as it was written."""
        if not file.is_file() or file in self.inputs:
            return False
        if is_edited := digest_of(file) != digest:
            logger.warning("%s is from an earlier run. It was edited since, so it is left in place.", file)
        return not is_edited

    def _taken(self, file: Store) -> StoreExistsError:
        rename = ", rename the table," if file.suffix == ".csv" else ""
        return StoreExistsError(
            f"{file} exists and is no result of an earlier run, so it is never replaced. "
            f"Move it{rename} or choose another output."
        )


@dataclass(frozen=True)
class FolderOutput(Output):
    folder: Path

    @property
    def posterior(self) -> Path:
        return self.folder / POSTERIOR

    def check(self, tables: Iterable[str], others: Iterable[str] = (REPORT,)) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise StoreExistsError(f"The output {self.folder} is a file. Give a folder.")
        ours = self._ledger()
        for file in map(as_path, self._targets(tables, others)):
            for folder in self._between(file):
                if folder.is_symlink() or folder.is_file():
                    raise StoreExistsError(f"{folder} must be a plain folder. Move it or choose another output.")
            if file.is_dir() or (file.exists() and self._name(file) not in ours):
                raise self._taken(file)

    def publish(self, posterior: Posterior, files: Files, confirm: Callable[[], None] = lambda: None) -> None:
        """Whatever can fail for lack of room comes before that."""
        self.check((), files)
        # The drafts lie as deep as the posterior will, so that its relative path to the problem holds in both.
        drafts = self.folder / DRAFTS
        try:
            posterior.to_zarr(drafts)
            (drafts / LEDGER).write_bytes(DIGESTS.dump_json(write_all(files, drafts), indent=2))
            confirm()
            # In this order, the ledger names every result at every moment.
            changes: dict[Path, Path | None] = dict.fromkeys(stale := list(self._stale(files)))
            changes |= {self.folder / name: drafts / name for name in (LEDGER, *files)}
            with adopting(drafts, self.posterior) as manifest:
                flush(drafts)
                for name in files:
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                switch(self.folder, changes | {self.posterior / ROOT_FILE: manifest})
            for folder in (folder for file in stale for folder in self._between(file)):
                with suppress(OSError):  # unless it is empty
                    folder.rmdir()
        finally:
            shutil.rmtree(drafts, ignore_errors=True)

    def recover(self) -> None:
        settle(self.folder)
        shutil.rmtree(self.folder / DRAFTS, ignore_errors=True)

    def results(self) -> list[Path]:
        files = [*(self.folder / name for name in self._ledger()), *sorted(self.posterior.rglob("[!.]*"))]
        return [*files, self.folder / PROBLEM / ROOT_FILE] if files else []

    def read_tables[T](self, read: Callable[[Path], T]) -> dict[str, T]:
        return {self._name(file): read(file) for file in self.results() if file.suffix == ".csv"}

    def _stale(self, kept: Collection[str]) -> Iterator[Path]:
        for name, digest in self._ledger().items():
            file = self.folder / name
            is_inside = file.parent.resolve().is_relative_to(self.folder.resolve())
            if name not in kept and is_inside and self._is_ours_to_remove(file, digest):
                yield file

    def _name(self, file: Path) -> str:
        return file.relative_to(self.folder).as_posix()

    def _between(self, file: Path) -> list[Path]:
        """Return the folders between a file and the output, the deepest first."""
        return [folder for folder in file.parents if self.folder in folder.parents]

    def _ledger(self) -> dict[str, str]:
        path = self.folder / LEDGER
        try:
            return DIGESTS.validate_json(path.read_bytes()) if path.exists() else {}
        except ValidationError:
            raise StoreError(f"{path}, the list of earlier results, is damaged. Delete it and those files.") from None


def write_all(files: Files, folder: Path) -> dict[str, str]:
    """Write the files into a folder, and return their digests. A file with two names is read once."""
    for name, write in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write(folder / name)
    inodes = {name: (folder / name).stat().st_ino or name for name in files}
    distinct = {inode: folder / name for name, inode in inodes.items()}
    digests = {inode: digest_of(file) for inode, file in distinct.items()}
    return {name: digests[inode] for name, inode in inodes.items()}


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
