"""An output in a bucket, where nothing can be renamed.

The results are first written under a new prefix. One conditional write of the ledger, which names that prefix,
commits them. They are then copied to their usual names, and the ledger is written again without the prefix.
A run that is killed after the commit leaves the copying to the next.
"""

import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from pydantic import BaseModel, Field, ValidationError

from fipsdask.errors import BusyError, StoreError
from fipsdask.pipeline.output import DRAFTS, POSTERIOR, REPORT, Files, FolderOutput, Output, write_all
from fipsdask.posterior.posterior import Posterior
from fipsdask.readers.paths import as_path
from fipsdask.runtime.places import remove_tree
from fipsdask.runtime.s3 import S3Path
from fipsdask.store.manifest import GROUP_NAME, ROOT_FILE, peek
from fipsdask.study.settings.schema import RunFile

LEDGER = ".fipsdask-results.json"
REQUESTS = 16  # at a time


class Ledger(BaseModel):
    files: dict[str, str] = {}  # the SHA-256 of each, by name
    pending: str = Field(default="", pattern=rf"^(\{DRAFTS}-[0-9a-f]+)?$")  # the prefix that has them for now
    stale: list[str] = []  # earlier results that are yet to be removed
    id: str = Field(default_factory=lambda: uuid4().hex)  # so that no version comes twice


def output_for(settings: RunFile) -> Output:
    if isinstance(settings.output, S3Path):
        return BucketOutput(settings.output, settings.inputs, settings.scenario)
    return FolderOutput(settings.output, settings.inputs, settings.scenario)


@dataclass(frozen=True)
class BucketOutput(Output):
    folder: S3Path

    def check(self, tables: Iterable[str], others: Iterable[str] = (REPORT,)) -> None:
        ours = self._read()[0].files
        for file in self._targets(tables, others):
            if str(file).removeprefix(f"{self.folder}/") not in ours and as_path(file).exists():
                raise self._taken(file)

    def publish(self, posterior: Posterior, files: Files, confirm: Callable[[], None] = lambda: None) -> None:
        self.check((), files)
        earlier, version = self._read()
        # The drafts lie as deep as the posterior will, so that its relative path to the problem holds in both.
        drafts = self.folder / f"{DRAFTS}-{uuid4().hex[:12]}"
        try:
            posterior.to_zarr(drafts)
            ledger = Ledger(files=_upload(files, drafts), pending=drafts.name, stale=list(self._unused(earlier, files)))
            self.check((), files)
            confirm()
        except BaseException:
            remove_tree(drafts)
            raise
        self._commit(ledger, version)
        self.recover()

    def recover(self) -> None:
        """Copy committed results to their usual names, and remove all drafts."""
        ledger, version = self._read()
        drafts = as_path(self.folder).glob(f"{DRAFTS}-*")
        if not (left := [self.folder / own.name for own in drafts if own.is_dir()]) and not ledger.pending:
            return
        if ledger.pending:
            self._settle(ledger)
        # This also stops a run that has lost its lease from committing drafts that are about to go.
        self._commit(Ledger(files=ledger.files), version)
        for own in left:
            remove_tree(own)

    def results(self) -> list[Path]:
        if not (ledger := self._read()[0]).files:
            return []
        files = [as_path(self.folder / name) for name in ledger.files]
        return [*files, *sorted(as_path(self.posterior).rglob("*")), as_path(self.problem / ROOT_FILE)]

    def read_tables[T](self, read: Callable[[Path], T]) -> dict[str, T]:
        """A run may publish meanwhile, so what was read counts only if the ledger is still the same."""
        while True:
            ledger, version = self._read()
            folder = self.folder / ledger.pending if ledger.pending else self.folder
            try:
                found = {name: read(as_path(folder / name)) for name in ledger.files if name.endswith(".csv")}
            except FileNotFoundError:
                if self._read()[1] == version:
                    raise
            else:
                if self._read()[1] == version:
                    return found

    def _settle(self, ledger: Ledger) -> None:
        drafts, posterior = self.folder / ledger.pending, self.folder / POSTERIOR
        if (group := peek(drafts).get("group")) is None:
            raise StoreError(f"The results in {drafts} are gone. Remove {self.folder}, or choose another output.")
        arrays = [file.key.removeprefix(f"{drafts.key}/") for file in (drafts / group).files()]
        _copy(drafts, posterior, arrays)
        _copy(drafts, posterior, [ROOT_FILE])  # last, so that the store is whole at every moment
        _copy(drafts, self.folder, ledger.files)
        self.folder.remove(self.folder / name for name in ledger.stale)
        for old in posterior.iterdir():
            if GROUP_NAME.fullmatch(old.name) and old.name != group:
                remove_tree(old)

    def _unused(self, earlier: Ledger, kept: Collection[str]) -> Iterator[str]:
        for name, digest in earlier.files.items():
            if name not in kept and self._is_ours_to_remove(as_path(self.folder / name), digest):
                yield name

    def _read(self) -> tuple[Ledger, str | None]:
        """Return the ledger and its version. In this order, a write in between makes the version stale."""
        if (version := (place := self.folder / LEDGER).version()) is None:
            return Ledger(), None
        try:
            return Ledger.model_validate_json(place.read_bytes()), version
        except ValidationError:
            raise StoreError(f"{place}, the list of earlier results, is damaged. Delete it and those files.") from None

    def _commit(self, ledger: Ledger, version: str | None) -> None:
        # A write whose answer is lost is sent again and refused, so a refusal alone says nothing.
        content = ledger.model_dump_json(indent=2).encode()
        if not (self.folder / LEDGER).write_if(version, content) and self._read()[0].id != ledger.id:
            raise BusyError(f"Another run has taken over {self.folder}. Let that one finish.")


def _upload(files: Files, drafts: S3Path) -> dict[str, str]:
    """Write the files on this machine, since some are made from others, and return their digests."""
    with tempfile.TemporaryDirectory(prefix="fipsdask-") as name:
        digests = write_all(files, folder := Path(name))
        with ThreadPoolExecutor(REQUESTS) as pool:
            list(pool.map(lambda own: (drafts / own).upload(folder / own), files))
        return digests


def _copy(source: S3Path, target: S3Path, names: Iterable[str]) -> None:
    with ThreadPoolExecutor(REQUESTS) as pool:
        list(pool.map(lambda name: (source / name).copy_to(target / name), names))
