"""The output folder, which may hold users' files too. A ledger says which tables in it are ours to replace."""

import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from hashlib import file_digest
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from fipsdask.api import InputError, Posterior, StoreError, StoreExistsError
from fipsdask.pipeline.sheets import Sheet
from fipsdask.runtime.shelf import Shelf
from fipsdask.store.manifest import check_free

logger = logging.getLogger(__name__)

LEDGER = ".fipsdask-tables.json"
DIGESTS = TypeAdapter(dict[str, str])  # of each table as it was written, by file name


@dataclass(frozen=True)
class Output:
    folder: Path
    inputs: Collection[Path]

    @property
    def posterior(self) -> Path:
        return self.folder / "posterior.zarr"

    def table(self, name: str) -> Path:
        return self.folder / f"{name}.csv"

    def check(self, names: Iterable[str]) -> None:
        """Refuse to go on if results of these names would replace anything but earlier results."""
        if self.folder.exists() and not self.folder.is_dir():
            raise StoreExistsError(f"The output {self.folder} is a file. Give a folder.")
        tables, ours = [self.table(name) for name in names], self._ledger()
        for target in (self.posterior, *tables):
            for source in self.inputs:
                if target.is_relative_to(source) or source.is_relative_to(target):
                    raise InputError(f"Writing {target} would change the input {source}. Choose another output.")
        check_free(self.posterior, "posterior", overwrite=True)
        for table in tables:
            if table.is_dir() or (table.exists() and table.name not in ours):
                raise StoreExistsError(
                    f"{table} exists and is no result of an earlier run, so it is never replaced. "
                    "Move it, rename the table, or choose another output."
                )

    def publish(self, posterior: Posterior, tables: Mapping[str, Sheet]) -> None:
        """Replace the earlier results. Whatever can fail for lack of room comes before the first is touched."""
        self.check(tables)
        earlier = self._ledger()
        with Shelf(self.folder) as drafts:
            written = {}
            for name, sheet in tables.items():
                sheet.to_csv(draft := drafts.folder / self.table(name).name)
                written[draft.name] = _digest(draft)
            # The first ledger claims the old tables and the new, so a run that is killed here blocks no other.
            for name, digests in (("both", earlier | written), ("new", written)):
                (drafts.folder / name).write_bytes(DIGESTS.dump_json(digests, indent=2))
            posterior.to_zarr(self.posterior, overwrite=True)
            (drafts.folder / "both").replace(self.folder / LEDGER)
            self._remove({name: digest for name, digest in earlier.items() if name not in written})
            for name in written:
                (drafts.folder / name).replace(self.folder / name)
            (drafts.folder / "new").replace(self.folder / LEDGER)

    def _remove(self, stale: Mapping[str, str]) -> None:
        for table in self.folder.glob("*.csv"):
            if table.name in stale and table.is_file() and table not in self.inputs:
                if _digest(table) == stale[table.name]:
                    table.unlink()
                else:
                    logger.warning("%s is from an earlier run. It was edited since, so it is left in place.", table)

    def _ledger(self) -> dict[str, str]:
        path = self.folder / LEDGER
        try:
            return DIGESTS.validate_json(path.read_bytes()) if path.exists() else {}
        except ValidationError:
            raise StoreError(f"{path}, the list of earlier tables, is damaged. Delete it and those tables.") from None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
