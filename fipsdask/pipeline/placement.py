"""The cluster that a run file asks for: its size, and how it is started or joined."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import dask
from distributed import Client

from fipsdask.errors import InputError
from fipsdask.pipeline.output import OWN
from fipsdask.readers.paths import expand
from fipsdask.runtime.clusters.batch import Batch, batch_cluster
from fipsdask.runtime.clusters.local import local_cluster, local_resources
from fipsdask.runtime.clusters.remote import connected
from fipsdask.runtime.clusters.supervision import Waiting, await_worker, supervised
from fipsdask.runtime.places import Store, remove_tree
from fipsdask.runtime.resources import Resources
from fipsdask.runtime.scratch import DiskScratch, Scratch
from fipsdask.runtime.sharing import shared
from fipsdask.store.manifest import checksum
from fipsdask.study.settings.cluster import QUEUE_KEYS, Cluster
from fipsdask.study.settings.schema import RunFile


@shared(repr)
def resources_of(cluster: Cluster) -> Resources:
    """Return the workers to plan for. An existing scheduler is asked for what is not given, and nothing is started."""
    if cluster.kind == "local":
        return local_resources(cluster.workers, cluster.memory, cluster.threads)
    if cluster.workers is not None and cluster.memory is not None:
        return Resources(cluster.workers, cluster.threads, cluster.memory)
    with _joined(cluster) as client, client.as_current():
        await_worker(client, _waiting(cluster))
        found = Resources.current()
    return replace(found, workers=cluster.workers or found.workers)


def batch_of(settings: RunFile, resources: Resources) -> Batch:
    cluster = settings.cluster
    options = {key: getattr(cluster, key) for key in QUEUE_KEYS}
    return Batch(cluster.kind, resources, logs=_beside_jobs(settings) / "jobs", tls=cluster.tls, **options)


def _beside_jobs(settings: RunFile) -> Path:
    """Return a folder that a queue's nodes see. Their logs and keys cannot go to a bucket."""
    if isinstance(settings.output, Path):
        return settings.output / OWN
    return Path.cwd() / f"{OWN}-{checksum(str(settings.output))}"


@contextmanager
def client_of(settings: RunFile, resources: Resources, scratch: Store) -> Iterator[Client]:
    """Give a client that has a worker, and under which Dask's temporary folder is `scratch`."""
    cluster = settings.cluster
    if cluster.kind == "local":
        with ExitStack() as stack:
            # Dask's own files need a disk.
            own = scratch if isinstance(scratch, Path) else stack.enter_context(DiskScratch(scratch)).folder
            client = stack.enter_context(local_cluster(resources, own, cluster.dashboard, cluster.dashboard_address))
            stack.enter_context(dask.config.set({"temporary-directory": str(scratch)}))
            yield client
        return
    with ExitStack() as stack:
        waiting, submitted = _waiting(cluster), None
        if cluster.kind == "existing":
            client = stack.enter_context(_joined(cluster))
        else:
            batch = batch_of(settings, resources)
            keys = scratch.parent if isinstance(scratch, Path) else _beside_jobs(settings)
            submitted = stack.enter_context(batch_cluster(batch, keys, cluster.dashboard, cluster.dashboard_address))
            client, waiting.failure = submitted.client, submitted.failure
        # A new folder tells the output from one of the same name on a node's own disk.
        stack.callback(remove_tree, marks := settings.output / OWN / "marks")
        mark = stack.enter_context(Scratch(marks)).folder
        stack.enter_context(supervised(client, resources, waiting, scratch, [*_samples(settings)], [mark]))
        if submitted is not None:
            submitted.adapt()
        yield client


def _joined(cluster: Cluster) -> AbstractContextManager[Client]:
    assert cluster.address is not None
    return connected(cluster.address, [path for path in (cluster.tls_ca, cluster.tls_cert, cluster.tls_key) if path])


def _waiting(cluster: Cluster) -> Waiting:
    source = {"slurm": "Slurm's queue", "pbs": "PBS's queue"}.get(cluster.kind, f"the scheduler at {cluster.address}")
    return Waiting(source, cluster.wait)


def _samples(settings: RunFile) -> Iterator[Path]:
    """Yield the first and the last file of each input. A folder alone could be an empty mount point."""
    for place in sorted(path for path in settings.inputs if "://" not in str(path)):
        with suppress(InputError):  # which the reader words better
            if (manifest := place / "zarr.json").is_file():
                found = [manifest]  # a store's other entries come and go
            else:
                found = sorted(place.iterdir()) if place.is_dir() else expand(place)
            yield from filter(Path.exists, dict.fromkeys(found[:1] + found[-1:]))
