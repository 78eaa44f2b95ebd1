"""Find workers that cannot read a store, before any task is sent to them."""

import asyncio

from fipsdask.errors import ClusterError, StoreError
from fipsdask.runtime.places import Store
from fipsdask.runtime.resources import current_client
from fipsdask.runtime.s3 import S3Path
from fipsdask.runtime.scratch import check_visible
from fipsdask.store.manifest import ROOT_FILE


def check_access(group: Store) -> None:
    """Refuse a store, or a group in one, that this process can read and some worker cannot."""
    if not isinstance(group, S3Path):
        if group.is_dir():  # otherwise the first read says what became of it
            check_visible(group, "Put the store on a file system that they share, or on S3.")
    elif (client := current_client()) is not None:
        answers = client.run(_fault, group, on_error="ignore")  # a worker may leave meanwhile
        faults = [(worker, fault) for worker, fault in answers.items() if fault]
        if faults and (group / ROOT_FILE).version() is not None:
            worker, fault = faults[0]
            raise ClusterError(
                f"{len(faults)} of the workers, {worker} among them, cannot read {group}. Each needs credentials of "
                f"its own, since none are sent to it. On that worker:\n{fault}"
            )


async def _fault(group: S3Path) -> str:
    try:
        # In a thread, since a slow server would otherwise stall the worker's heartbeat.
        version = await asyncio.to_thread((group / ROOT_FILE).version)
    except StoreError as error:
        return str(error)
    return "" if version else "Nothing is there. Check AWS_ENDPOINT_URL."
