"""The output folder, which may hold users' files too. A ledger says which files in it are ours to replace."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from hashlib import file_digest
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import TypeAdapter, ValidationError

from fipsdask.api import InputError, Posterior, StoreError, StoreExistsError
from fipsdask.runtime.shelf import Shelf
from fipsdask.store.manifest import check_free

logger = logging.getLogger(__name__)

LEDGER = ".fipsdask-tables.json"
DIGESTS = TypeAdapter(dict[str, str])  # of each file as it was written, by name
REPORT = "report.html"

Files: TypeAlias = Mapping[str, Callable[[Path], Any]]
"""What writes each file, by its name."""


@dataclass(frozen=True)
class Output:
    folder: Path
    inputs: Collection[Path]

    @property
    def posterior(self) -> Path:
        return self.folder / "posterior.zarr"

    def table(self, name: str) -> Path:
        return self.folder / f"{name}.csv"

    def check(self, tables: Iterable[str], others: Iterable[str] = (REPORT,)) -> None:
        """Refuse to go on if these tables and other files would replace anything but earlier results."""
        if self.folder.exists() and not self.folder.is_dir():
            raise StoreExistsError(f"The output {self.folder} is a file. Give a folder.")
        files, ours = [*map(self.table, tables), *(self.folder / name for name in others)], self._ledger()
        for target in (self.posterior, *files):
            for source in self.inputs:
                if target.is_relative_to(source) or source.is_relative_to(target):
                    raise InputError(f"Writing {target} would change the input {source}. Choose another output.")
        check_free(self.posterior, "posterior", overwrite=True)
        for file in files:
            if file.is_dir() or (file.exists() and file.name not in ours):
                rename = ", rename the table," if file.suffix == ".csv" else ""
                raise StoreExistsError(
                    f"{file} exists and is no result of an earlier run, so it is never replaced. "
                    f"Move it{rename} or choose another output."
                )

    def publish(self, posterior: Posterior, files: Files) -> None:
        """Replace the earlier results. Whatever can fail for lack of room comes before the first is touched."""
        self.check((), files)
        with Shelf(self.folder) as drafts:
            written = self._draft(files, drafts.folder)
            posterior.to_zarr(self.posterior, overwrite=True)
            self._move_in(written, drafts.folder)

    def _draft(self, files: Files, drafts: Path) -> dict[str, str]:
        """Write the files and two ledgers into a folder of drafts, and return the files' digests."""
        for name, write in files.items():
            write(drafts / name)
        written = {name: _digest(drafts / name) for name in files}
        # The first ledger claims the old files and the new, so a run that is killed while moving blocks no other.
        for name, digests in (("both", self._ledger() | written), ("new", written)):
            (drafts / name).write_bytes(DIGESTS.dump_json(digests, indent=2))
        return written

    def _move_in(self, written: Collection[str], drafts: Path) -> None:
        stale = {name: digest for name, digest in self._ledger().items() if name not in written}
        (drafts / "both").replace(self.folder / LEDGER)
        self._remove(stale)
        for name in written:
            (drafts / name).replace(self.folder / name)
        (drafts / "new").replace(self.folder / LEDGER)

    def _remove(self, stale: Mapping[str, str]) -> None:
        for file in self.folder.iterdir():
            if file.name in stale and file.is_file() and file not in self.inputs:
                if _digest(file) == stale[file.name]:
                    file.unlink()
                else:
                    logger.warning("%s is from an earlier run. It was edited since, so it is left in place.", file)

    def _ledger(self) -> dict[str, str]:
        path = self.folder / LEDGER
        try:
            return DIGESTS.validate_json(path.read_bytes()) if path.exists() else {}
        except ValidationError:
            raise StoreError(f"{path}, the list of earlier results, is damaged. Delete it and those files.") from None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
