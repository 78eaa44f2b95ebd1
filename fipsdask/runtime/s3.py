"""Paths in S3 buckets, with as much of pathlib's interface as fipsdask uses.

A path is two names and nothing else. So it travels in task graphs, and each process finds its own credentials.
"""

import errno
import logging
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from fipsdask.errors import StoreError

MOST_PARTS = 10_000  # of one upload
MOST_DELETED = 1000  # by one request
PART_BYTES = 2**24  # of an upload, which holds at most two such parts in memory
UNMET = {"PreconditionFailed", "ConditionalRequestConflict"}  # S3's answers to a condition that fails


class AccessError(StoreError):
    """S3 cannot be reached, or refuses. This says nothing of the store, which may be whole."""


class UnmetError(Exception):
    """The object was not in the state that a conditional write asked for."""


class Status(NamedTuple):
    """An object's size and ETag, under the names of a file's status. A number from the ETag stands for its times."""

    st_size: int
    etag: str

    @property
    def st_mtime_ns(self) -> int:
        return xxhash.xxh32_intdigest(self.etag.encode())

    @property
    def st_ctime_ns(self) -> int:
        return xxhash.xxh3_64_intdigest(self.etag.encode())


@lru_cache(maxsize=1)
def _connect(process: int, settings: int) -> Any:
    """Return a connection. It is made anew after a fork, and when the AWS variables change."""
    try:
        from s3fs import S3FileSystem
    except ImportError:
        raise AccessError("Paths on S3 need the package s3fs. In fipsdask's folder, run: pip install '.[s3]'") from None
    # At DEBUG these log each request's headers, with the key's name and the session token, and the server's answers.
    for logger in map(logging.getLogger, ("botocore", "aiobotocore", "s3fs")):
        logger.setLevel(logger.level or max(logger.getEffectiveLevel(), logging.INFO))
    # Tasks already read side by side. Splitting a read would cost a request for the size of each object.
    return S3FileSystem(use_listings_cache=False, skip_instance_cache=True, max_concurrency=1)


@dataclass(frozen=True, order=True)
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

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    def with_name(self, name: str) -> S3Path:
        return self.parent / name

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Do nothing, since a folder is there as soon as an object is in it."""

    def resolve(self) -> S3Path:
        return S3Path(self.bucket, posixpath.normpath(f"/{self.key}")[1:])

    def exists(self) -> bool:
        return bool(self._list("ls"))

    def is_dir(self) -> bool:
        return self._list("ls") not in ([], [self])

    def is_file(self) -> bool:
        return self.version() is not None

    def iterdir(self) -> list[S3Path]:
        # Consoles mark a new folder with an empty object of its own name.
        return [path for path in self._list("ls") if path.key.rstrip("/") != self.key]

    def glob(self, pattern: str) -> list[S3Path]:
        """Return what matches a pattern, part by part. This path's own name is never taken for one."""
        first, _, rest = pattern.partition("/")
        found = [path for path in self.iterdir() if fnmatchcase(path.name, first)]
        return [inner for path in found for inner in path.glob(rest)] if rest else found

    def sizes(self) -> dict[S3Path, int]:
        """Return the bytes of every object below this path."""
        found = self._ask(lambda s3: s3.find(str(self), detail=True))
        return {S3Path(self.bucket, name.partition("/")[2]): about["size"] for name, about in found.items()}

    def files(self) -> list[S3Path]:
        """Return every object below this path."""
        return self._list("find")

    def listing(self, start: str, is_deep: bool) -> Iterator[tuple[S3Path, Status | None]]:
        """Yield what lies in this folder, or anywhere below, under a name that begins so. A folder has no status."""
        request = {"Prefix": posixpath.join(self.key, "") + start} | ({} if is_deep else {"Delimiter": "/"})
        while True:
            page = self._call("list_objects_v2", **request)
            for own in page.get("Contents", ()):
                if not own["Key"].endswith("/"):  # by which consoles mark a folder
                    yield S3Path(self.bucket, own["Key"]), Status(own["Size"], own["ETag"])
            for own in page.get("CommonPrefixes", ()):
                yield S3Path(self.bucket, own["Prefix"].rstrip("/")), None
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def stat(self) -> Status:
        about = self._call("head_object", Key=self.key)
        return Status(about["ContentLength"], about["ETag"])

    def read_bytes(self) -> bytes:
        return bytes(self._ask(lambda s3: s3.cat_file(str(self))))

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def write_bytes(self, content: bytes) -> None:
        self._ask(lambda s3: s3.pipe_file(str(self), content))

    def write_text(self, text: str, encoding: str = "utf-8") -> None:
        self.write_bytes(text.encode(encoding))

    def download(self, file: Path) -> None:
        self._ask(lambda s3: s3.get_file(str(self), str(file)))

    def upload(self, file: Path) -> None:
        part_bytes = max(PART_BYTES, file.stat().st_size // MOST_PARTS + 1)
        self._ask(lambda s3: s3.put_file(str(file), str(self), chunksize=part_bytes))

    def copy_to(self, target: S3Path) -> None:
        """Have the server copy this object."""
        self._ask(lambda s3: s3.cp_file(str(self), str(target)))

    def unlink(self, missing_ok: bool = True) -> None:
        """Delete this object. S3 does not tell whether there was one."""
        self.remove([self])

    def write_files(self, files: Mapping[str, bytes]) -> None:
        """Write objects below this path, by their names."""
        self._ask(lambda s3: s3.pipe({str(self / name): content for name, content in files.items()}))

    def version(self) -> str | None:
        """Return a tag that changes when this object does, or None if there is no object."""
        try:
            return self.stat().etag
        except FileNotFoundError:
            return None

    def age(self) -> float:
        """Return the seconds since this object was written, by the server's clock alone."""
        answer = self._call("head_object", Key=self.key)
        now = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
        return float((now - answer["LastModified"]).total_seconds())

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
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise  # from this machine's disk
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
