"""Find workers that cannot read a store, before any task is sent to them."""

from fipsdask.runtime.places import Store
from fipsdask.runtime.s3 import S3Path
from fipsdask.runtime.scratch import check_visible


def check_access(group: Store) -> None:
    """Refuse a store, or a group in one, that this process can read and some worker cannot."""
    if isinstance(group, S3Path) or group.is_dir():  # otherwise the first read says what became of it
        check_visible(group, "Put the store on a file system that they share, or in a bucket: s3://bucket/path.")
