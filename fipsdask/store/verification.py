"""Check every chunk of a store against its manifest."""

from collections.abc import Sequence
from dataclasses import replace

from fipsdask.errors import StoreError
from fipsdask.linalg.arrays import cut
from fipsdask.model.labels import counted
from fipsdask.runtime.graphs import map_tasks
from fipsdask.runtime.places import Store
from fipsdask.runtime.s3 import AccessError
from fipsdask.store.access import check_access
from fipsdask.store.arrays import StoredArray
from fipsdask.store.forward import store_of
from fipsdask.store.manifest import Location, Reader, arrays_in, reading
from fipsdask.store.parts import read_parts, remove_parts

ARRAYS_PER_TASK = 32
MOST_LISTED = 20


def verify(path: Location) -> int:
    """Check every array of a store against its checksum.

    For a posterior, that includes the blocks of H that it refers to.

    Parameters
    ----------
    path : path or str
        A stored problem or posterior.

    Returns
    -------
    int
        The count of arrays, all of which are whole.

    Raises
    ------
    StoreError
        It names the arrays that are lost or damaged.

    Examples
    --------
    >>> fd.examples.two_regions().to_zarr("problem.zarr")
    >>> fd.verify("problem.zarr") > 0
    True
    """
    return reading(path, None, _verify)


def _verify(reader: Reader) -> int:
    arrays = [StoredArray(reader.store, entry) for entry in arrays_in(reader.content)]
    for batch in reader.content.get("problem", reader.content)["batches"]:
        if (forward := batch["forward"])["store"] is not None:
            arrays += [StoredArray(store_of(reader, forward), entry) for entry in arrays_in(forward["blocks"])]
    # A run keeps more in a part than the manifest names.
    named = {array.entry["array"] for array in arrays}
    groups = {name.partition("/")[0] for name in named}
    kept = arrays_in([part.content for part in read_parts(reader.store) if part.name in groups])
    arrays += [StoredArray(reader.store, entry) for entry in kept if entry["array"] not in named]
    for store in {array.store for array in arrays}:
        check_access(store)
    if faults := [fault for fault in _faults(arrays) if fault]:
        listed = [fault.partition("\n")[0] for fault in faults[:MOST_LISTED]] + ["..."] * (len(faults) > MOST_LISTED)
        count = f"{len(faults):,} of {counted(len(arrays), 'array')} failed. Restore the store, or write it again."
        raise StoreError("\n".join([*listed, count]))
    return len(arrays)


def remove_damaged_parts(store: Store) -> int:
    """Remove the parts that have a lost or damaged chunk, so that their files are read again. Return their count."""
    arrays = [StoredArray(store, entry) for part in read_parts(store) for entry in arrays_in(part.content)]
    damaged = {
        own.entry["array"].partition("/")[0] for own, fault in zip(arrays, _faults(arrays), strict=True) if fault
    }
    remove_parts(store, damaged)
    return len(damaged)


def _faults(arrays: Sequence[StoredArray]) -> list[str]:
    runs = map_tasks("verify", _check, (arrays[run] for run in cut(len(arrays), ARRAYS_PER_TASK)))
    return [fault for run in runs for fault in run]


def _check(arrays: Sequence[StoredArray]) -> list[str]:
    faults = []
    for array in arrays:
        try:
            replace(array, may_use_copy=False).load()
            faults.append("")
        except AccessError:
            raise
        except StoreError as error:
            faults.append(str(error))
    return faults
