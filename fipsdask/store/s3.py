"""Paths in S3 buckets, with as much of pathlib's interface as stores use.

A path is two names and nothing else. So it travels in task graphs, and each process finds its own credentials.
"""

import logging
import os
import posixpath
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fipsdask.errors import StoreError

MOST_DELETED = 1000  # by one request
UNMET = {"PreconditionFailed", "ConditionalRequestConflict"}  # S3's answers to a condition that fails


class AccessError(StoreError):
    """S3 cannot be reached, or refuses. This says nothing of the store, which may be whole."""


class UnmetError(Exception):
    """The object was not in the state that a conditional write asked for."""


@lru_cache(maxsize=1)
def _connect(process: int, settings: int) -> Any:
    """Return a connection. It is made anew after a fork, and when the AWS variables change."""
    try:
        from s3fs import S3FileSystem
    except ImportError:
        raise AccessError(
            "Stores on S3 need the package s3fs. In fipsdask's folder, run: pip install '.[s3]'"
        ) from None
    # At DEBUG these log each request's headers, with the key's name and the session token, and the server's answers.
    for logger in map(logging.getLogger, ("botocore", "aiobotocore", "s3fs")):
        logger.setLevel(logger.level or max(logger.getEffectiveLevel(), logging.INFO))
    # Tasks already read side by side. Splitting a read would cost a request for the size of each object.
    return S3FileSystem(use_listings_cache=False, skip_instance_cache=True, max_concurrency=1)


@dataclass(frozen=True)
class S3Path:
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    def __truediv__(self, name: str) -> S3Path:
        return S3Path(self.bucket, posixpath.join(self.key, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def parent(self) -> S3Path:
        return S3Path(self.bucket, posixpath.dirname(self.key))

    def resolve(self) -> S3Path:
        return S3Path(self.bucket, posixpath.normpath(f"/{self.key}")[1:])

    def exists(self) -> bool:
        return bool(self._list("ls"))

    def is_dir(self) -> bool:
        return self._list("ls") not in ([], [self])

    def iterdir(self) -> list[S3Path]:
        # Consoles mark a new folder with an empty object of its own name.
        return [path for path in self._list("ls") if path.key.rstrip("/") != self.key]

    def files(self) -> list[S3Path]:
        """Return every object below this path."""
        return self._list("find")

    def read_bytes(self) -> bytes:
        return bytes(self._ask(lambda s3: s3.cat_file(str(self))))

    def write_files(self, files: Mapping[str, bytes]) -> None:
        """Write objects below this path, by their names."""
        self._ask(lambda s3: s3.pipe({str(self / name): content for name, content in files.items()}))

    def version(self) -> str | None:
        """Return a tag that changes when this object does, or None if there is no object."""
        try:
            return str(self._call("head_object", Key=self.key)["ETag"])
        except FileNotFoundError:
            return None

    def write_if(self, version: str | None, content: bytes) -> bool:
        """Write this object if it still has the version given, as one step. Return whether it had."""
        condition = {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
        try:
            self._call("put_object", Key=self.key, Body=content, **condition)
        except UnmetError, FileNotFoundError:
            return False
        return True

    def remove(self, files: Iterable[S3Path]) -> None:
        """Delete objects of this bucket. They go by exact name, where s3fs would take a name for a pattern."""
        keys = [{"Key": file.key} for file in files]
        for start in range(0, len(keys), MOST_DELETED):
            self._call("delete_objects", Delete={"Objects": keys[start : start + MOST_DELETED], "Quiet": True})

    def _list(self, method: str) -> list[S3Path]:
        try:
            names = self._ask(lambda s3: getattr(s3, method)(str(self), detail=False))
        except FileNotFoundError:
            return []
        return [S3Path(self.bucket, name.partition("/")[2]) for name in names]

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._ask(lambda s3: s3.call_s3(method, Bucket=self.bucket, **arguments))

    def _ask(self, request: Callable[[Any], Any]) -> Any:
        """Return the answer to a request. Of an error only the kind is kept, since its text may quote credentials."""
        s3 = _connect(os.getpid(), hash(frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))))
        try:
            return request(s3)
        except Exception as error:  # botocore's and aiohttp's errors have no common base
            answer = getattr(error.__cause__ or error.__context__, "response", None) or {}
            kind = answer.get("Error", {}).get("Code") or type(error).__name__
            is_absent = isinstance(error, FileNotFoundError)
        # Raised out here, so that the first error is not attached.
        if kind == "NoSuchBucket":
            raise AccessError(f"There is no bucket {self.bucket!r}. Create it, or check its name and AWS_ENDPOINT_URL.")
        if is_absent:
            raise FileNotFoundError(str(self))
        if kind in UNMET:
            raise UnmetError
        raise AccessError(
            f"A request for {self} failed: {kind}. Check the AWS credentials of this machine, what they are allowed, "
            "and AWS_ENDPOINT_URL if the server is not Amazon's."
        )
