"""Where stores, scratch files and checkpoints may lie: in a folder, or under a path in an S3 bucket."""

import os
import posixpath
import re
import shutil
from contextlib import suppress
from pathlib import Path

from fipsdask.errors import StoreError
from fipsdask.runtime.s3 import AccessError, S3Path

type Location = str | os.PathLike[str] | S3Path
"""What names a store."""

type Store = Path | S3Path

SCHEME = re.compile(r"\s*([A-Za-z][A-Za-z0-9+]+):/")  # a Path leaves a URL one slash
BUCKET = re.compile(r"\w[\w.-]*", re.ASCII)
SECRET_MARKS = "@?#"  # which set off a user and password, or a signature


def is_url(text: str) -> bool:
    return "://" in text or bool(SCHEME.match(text))


def locate(location: Location, what: str = "store") -> Store:
    """Return the place of a store, or of `what` else. A URL that is refused is never quoted, since it may hold keys."""
    if isinstance(location, S3Path):
        return location
    if not is_url(text := os.fspath(location)):
        return Path(location).expanduser().resolve()
    if (scheme := SCHEME.match(text)) is None or scheme[1].lower() != "s3":
        given = f"a URL that starts with {scheme[1]}://" if scheme else "another URL"
        raise StoreError(f"A {what} must be a folder or s3://bucket/path, not {given}.")
    if any(mark in text for mark in SECRET_MARKS):
        raise StoreError(
            f"The URL of a {what} must not hold credentials or options, so it cannot have '@', '?' or '#'. Give "
            "s3://bucket/path, and put the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or ~/.aws/credentials."
        )
    if not text.startswith("/", scheme.end()):
        raise StoreError(f"The URL of a {what} needs two slashes after 's3:'. A Path drops one, so give it as a str.")
    bucket, *names = text[scheme.end() + 1 :].rstrip().rstrip("/").split("/")
    if not BUCKET.fullmatch(bucket) or not names or {"", ".", ".."} & set(names):
        raise StoreError(
            f"The URL of a {what} must be s3://bucket/path, with no empty, '.' or '..' part. "
            "A server's host and port go in AWS_ENDPOINT_URL."
        )
    return S3Path(bucket, "/".join(names))


def relative(target: Store, start: Store) -> str | None:
    """Return the way from one store to another, if both are on a file system or in one bucket."""
    if isinstance(target, Path) and isinstance(start, Path):
        return os.path.relpath(target, start)
    if isinstance(target, S3Path) and isinstance(start, S3Path) and target.bucket == start.bucket:
        return posixpath.relpath(f"/{target.key}", f"/{start.key}")
    return None


def remove_tree(place: Store) -> None:
    """Remove a folder with all that is in it, as far as that can be done. What stays behind only takes room."""
    if isinstance(place, Path):
        shutil.rmtree(place, ignore_errors=True)
    else:
        with suppress(AccessError):
            place.remove(place.files())


def nearest_existing(path: Path) -> Path:
    """Return a path if it exists, and otherwise the closest of its parents that does."""
    return next(place for place in (path, *path.parents) if os.access(place, os.F_OK))


def free_bytes(place: Store) -> float:
    """Return the room in a folder, which need not exist yet. A bucket has no limit that it would tell."""
    return shutil.disk_usage(nearest_existing(place)).free if isinstance(place, Path) else float("inf")
