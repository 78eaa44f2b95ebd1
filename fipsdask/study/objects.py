"""Objects that stand where a key names files. Each is written to a file once, and from there on it is one.

So no reader is written twice, and workers see an object as they see any input. The file lies in a folder that is named
by a checksum of the content and is never written again, so a run is up to date for as long as the content is the same.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import dask
import numpy as np
import pandas as pd
import xarray as xr
import xxhash

from fipsdask.errors import FipsdaskError, InputError, within
from fipsdask.linalg.arrays import cut
from fipsdask.problem import Problem
from fipsdask.readers.paths import as_path
from fipsdask.runtime.cache import writing_file
from fipsdask.runtime.places import Store, remove_tree
from fipsdask.runtime.s3 import S3Path
from fipsdask.runtime.scratch import DiskScratch, Scratch
from fipsdask.runtime.sharing import shared, sharing
from fipsdask.store.manifest import GROUP_NAME, Reader, checksum
from fipsdask.study import conversions
from fipsdask.study.settings.scenarios import Scenario
from fipsdask.study.settings.schema import Settings
from fipsdask.study.settings.values import InMemory, Section

SLAB_BYTES = 2**26

_digests: WeakKeyDictionary[Problem, str] = WeakKeyDictionary()


def written[S: Settings](settings: S, folder: Store) -> S:
    """Return settings that name a file below `folder` in place of each object, except a Problem."""
    names, counts = dict[str, str](), Counter[str]()

    def replaced(value: Any, keys: tuple[str, ...], title: str) -> Any:
        if isinstance(value, InMemory) and not isinstance(value.data, Problem):
            name, counts[keys[0]] = f"the {type(value.data).__name__} under {title!r}", counts[keys[0]] + 1
            try:
                path = _write(value.data, keys, f"{keys[0]}{counts[keys[0]]}", folder)
            except (ValueError, TypeError) as error:
                raise InputError(f"Cannot use {name}: {error}") from None
            names.setdefault(str(path), name)
            return path
        if isinstance(value, Scenario):
            with within(".".join(keys)):
                names.update((own := written(value.settings, folder))._objects | names)
            return Scenario(own, value.changes)
        if isinstance(value, list):
            return [replaced(own, keys, f"{title}[{k}]" if len(value) > 1 else title) for k, own in enumerate(value)]
        if isinstance(value, dict):
            return {key: replaced(own, (*keys, key), f"{title}.{key}".lstrip(".")) for key, own in value.items()}
        if isinstance(value, Section):
            given = {key: own for key, own in value if key in value.model_fields_set}
            return value.model_copy(update=replaced(given, keys, title))
        return value

    with sharing(None if settings.scenario else {}):  # an object is written once, however many scenarios inherit it
        found: S = replaced(settings, (), "")
    found._objects = names
    return found


@contextmanager
def named(settings: Settings) -> Iterator[None]:
    """Let faults name an object by its key, and not by a file that its user never saw."""
    try:
        yield
    except FipsdaskError as error:
        error.args = tuple(settings.worded(part) if isinstance(part, str) else part for part in error.args)
        raise


def remove_unused(settings: Settings, folder: Store) -> None:
    used = {str(parent) for name in settings._objects for parent in as_path(name).parents}
    for own in folder.glob("*"):
        if str(own) not in used:
            remove_tree(own)


def digest_of_problem(problem: Problem) -> str:
    """Return a checksum of all that a store of the problem holds, which takes a pass over H."""
    if problem not in _digests:
        with Scratch() as scratch:
            problem.to_zarr(store := scratch.folder / "problem.zarr")
            _digests[problem] = checksum(GROUP_NAME.sub("", json.dumps(Reader.open(store).content, sort_keys=True)))
    return _digests[problem]


@shared(lambda data, *where: (id(data), *where))
def _write(data: Any, keys: tuple[str, ...], stem: str, folder: Store) -> Path:
    """Readers take sites, receptors and dates from the names of files, so an object from a file keeps its name."""
    content = conversions.for_key(data, keys[2:] if keys[0] == "gases" else keys)
    write: Callable[[Path], object]
    if isinstance(content, pd.DataFrame):
        text = content.to_csv(index=False, lineterminator="\n").encode()
        name, digest, write = Path(f"{stem}.csv"), xxhash.xxh3_64_hexdigest(text), partial(Path.write_bytes, data=text)
    else:
        source = Path(str(data.encoding.get("source") or stem) if isinstance(data, xr.Dataset | xr.DataArray) else stem)
        name, digest, write = Path(source.parent.name, f"{source.stem}.nc"), _digest(content), partial(_save, content)
    own = folder / checksum([digest, str(name)])
    if isinstance(own, S3Path):
        if not (place := own / name.as_posix()).is_file():
            with writing_file(place) as path:
                write(path)
        return as_path(place)
    if not own.exists():
        with DiskScratch(folder) as draft:  # so that half a file never has the name
            filled = draft.folder / "own"
            (path := filled / name).parent.mkdir(parents=True)
            write(path)
            filled.rename(own)
    return own / name


def _digest(data: xr.Dataset) -> str:
    def about(holder: Any) -> list[tuple[str, object]]:
        return sorted((key, np.asarray(value).tolist()) for key, value in holder.attrs.items())

    running = xxhash.xxh3_64(repr(about(data)).encode())
    for name in sorted(data.variables, key=str):
        own = data.variables[name]
        running.update(repr([name, own.dims, own.shape, str(own.dtype), about(own)]).encode())
        for slab in (own[some] for some in cut(len(own), _depth(own))) if own.ndim else [own]:
            values = slab.to_numpy()
            running.update((values.astype(str) if values.dtype == object else values).tobytes())
    return running.hexdigest()


def _depth(variable: xr.Variable) -> int:
    """Return how many entries of the first dimension to hold in memory at a time."""
    return max(SLAB_BYTES * len(variable) // max(variable.nbytes, 1), 1)


def _save(data: xr.Dataset, path: Path) -> None:
    if dask.is_dask_collection(data):
        data.to_netcdf(path, engine="netcdf4")
        return
    # A variable that was opened from a file would otherwise be loaded whole.
    large = {name: own.variable for name, own in data.items() if own.nbytes > SLAB_BYTES and own.dtype != object}
    with dask.config.set(scheduler="synchronous"):
        slabs = {name: own.chunk({own.dims[0]: _depth(own)}) for name, own in large.items()}
        data.assign(slabs).to_netcdf(path, engine="netcdf4")
