"""The section [cluster]: where a run's workers are, and how the command line and the environment change that."""

import os
import re
from datetime import timedelta
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, model_validator

from fipsdask import limits
from fipsdask.errors import InputError
from fipsdask.study.settings.values import Bytes, Count, Duration, LocalFile, Section, Sections, Word, at_most, plain

Kind = Literal["local", "existing", "slurm", "pbs"]
ADDRESS_VARIABLE = "DASK_SCHEDULER_ADDRESS"
HOST = r"(?:[\w.-]+|\[[\da-fA-F:]+\])"
ADDRESS = re.compile(rf"(?:(?:tcp|tls)://)?{HOST}:(\d{{1,5}})")
ADDRESS_RULE = 'must be a scheduler\'s host and port, such as "tls://node1:8786"'
TLS_FILES = ("tls_ca", "tls_cert", "tls_key")
QUEUE_KEYS = ("queue", "account", "walltime", "min_workers", "directives", "setup", "python", "host", "interface")


def _matching(pattern: str, rule: str) -> AfterValidator:
    def check(text: str) -> str:
        if not (text.isprintable() and re.fullmatch(pattern, text.strip())):
            raise ValueError(rule)
        return text.strip()

    return AfterValidator(check)


def _is_address(text: str) -> bool:
    return (found := ADDRESS.fullmatch(text)) is not None and 0 < int(found[1]) < 2**16


def _address(text: str) -> str:
    if not _is_address(text.strip()):
        raise ValueError(ADDRESS_RULE)
    return text.strip()


Name = Annotated[str, _matching(r"[\w@][\w.,:@+/-]*", "must be one word of letters, digits and . , : @ + / _ -")]
Line = Annotated[str, _matching(r".+", "must be one line of text; give several as a list")]
Option = Annotated[str, _matching(r"-.+", 'must be one line that starts with an option, such as "--qos=long"')]
Host = Annotated[str, _matching(HOST, "must be a host's name or its IP address")]
Listening = Annotated[str, _matching(rf"{HOST}:\d{{1,5}}", 'must be a host and a port, such as "127.0.0.1:8787"')]


class Cluster(Section):
    """Where a run's workers are. The answer is the same on every kind of cluster.

    Keys of other kinds than the chosen one are allowed, so that one file serves them all.
    """

    kind: Word[Kind] = "local"
    """`"local"` starts processes on this machine. `"existing"` joins a running scheduler, and is the default if there
    is an `address`. `"slurm"` and `"pbs"` submit a batch job for each worker."""
    workers: Annotated[Count, at_most(limits.WORKERS)] | None = None
    """The count of worker processes. Locally the default is enough to use the cores, as far as memory allows. Slurm and
    PBS need this key, which is the most jobs at once."""
    threads: Annotated[Count, at_most(limits.THREADS)] = 1
    """The threads of each worker."""
    memory: Bytes | None = None
    """The memory of each worker, such as `"2GB"`. Locally the default is an equal share of 80% of the machine's. Slurm
    and PBS need this key."""
    dashboard: bool = True
    """Whether a cluster that the run starts serves Dask's dashboard."""
    dashboard_address: Listening | None = None
    """Where the dashboard listens. By default that is `"127.0.0.1:8787"`, or else a free port. It has no password, so
    prefer forwarding the port with SSH."""
    wait: Duration = timedelta(hours=1)
    """How long a run waits with no worker at all, at its start or later, before it fails."""

    address: Annotated[str, AfterValidator(_address)] | None = None
    """The address of a running scheduler, such as `"tls://node1:8786"`. Without `tls://` or `tcp://`, it uses TLS if
    there is a certificate."""
    tls_ca: LocalFile | None = None
    """For a running scheduler, the PEM file of the certificate authority. Give all three TLS files, or none for Dask's
    own TLS settings."""
    tls_cert: LocalFile | None = None
    """For a running scheduler, the PEM file of your certificate."""
    tls_key: LocalFile | None = None
    """For a running scheduler, the PEM file of your private key."""

    queue: Name | None = None
    """The Slurm partition or PBS queue. By default the system chooses."""
    account: Name | None = None
    """The account that batch jobs are charged to. By default the system chooses."""
    walltime: Duration = timedelta(hours=1)
    """The time limit of each batch job, such as `"30min"`."""
    min_workers: Annotated[Count, at_most(limits.WORKERS)] = 1
    """How many batch jobs are kept while there is little to do."""
    directives: Sections[Option] = []
    """More options for `sbatch` or `qsub`, such as `["--qos=long"]`."""
    setup: Sections[Line] = []
    """Shell commands that a batch job runs before its worker. The report prints the run file, so put no secret here."""
    python: Line | None = None
    """The path of Python on the nodes. By default it is that of the run itself."""
    host: Host | None = None
    """The address on which the scheduler listens for batch jobs. By default it listens on every interface."""
    interface: Name | None = None
    """In place of `host`, the network that batch jobs use, such as `"ib0"`."""
    tls: bool = True
    """Whether batch jobs connect over TLS. Without it, whoever reaches the scheduler's port can run code as you."""

    @model_validator(mode="before")
    @classmethod
    def _has_a_kind(cls, given: Any) -> Any:
        if not isinstance(given := plain(given), dict):
            return given
        # Refused here rather than at the key, whose message would quote the value.
        if any("-----BEGIN" in str(value) for value in given.values()):
            raise ValueError("holds the text of a key or a certificate. Put that in a file, and give the file's path")
        if "kind" not in given and (idle := [key for key in QUEUE_KEYS if key in given]):
            raise ValueError(f'has the key {idle[0]!r}, so it needs kind = "slurm" or "pbs"')
        return {"kind": "existing", **given} if given.get("address") else given

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if 0 < len(lacking := [key for key in TLS_FILES if getattr(self, key) is None]) < len(TLS_FILES):
            raise ValueError(f"needs all of {', '.join(TLS_FILES)} or none, but lacks {lacking[0]!r}")
        if self.workers is not None and self.min_workers > self.workers:
            raise ValueError(f"has min_workers = {self.min_workers}, which is more than workers = {self.workers}")
        if self.host and self.interface:
            raise ValueError("has both 'host' and 'interface', which say the same thing, so remove one")
        if self.walltime < timedelta(minutes=1):
            raise ValueError('has a walltime of under a minute. Give one such as "2h"')
        return self

    def placed(self, kind: str | None = None, address: str | None = None) -> Self:
        """Return the cluster to use. The arguments come first, then the environment, and then the run file."""
        if kind is not None and (kind := kind.strip().lower()) not in get_args(Kind):
            raise InputError(f"--cluster must be one of {', '.join(get_args(Kind))}, not {kind!r}.")
        origin = "--address"
        if kind not in (None, "existing"):
            if address is not None:
                raise InputError(f"--address joins a cluster, and --cluster {kind} starts one. Give one of the two.")
        elif address is None:
            origin, address = ADDRESS_VARIABLE, os.environ.get(ADDRESS_VARIABLE) or None
        changes: dict[str, Any] = {"kind": kind or self.kind}
        if address is not None:
            if not _is_address(address.strip()):
                raise InputError(f"{origin} {ADDRESS_RULE}, not {address!r}.")
            changes = {"kind": "existing", "address": address.strip()}
        if kind == "local" and self.kind != "local":
            changes |= {"workers": None, "threads": 1, "memory": None}  # which were meant for other machines
        placed = self.model_copy(update=changes)
        if placed.kind == "existing" and placed.address is None:
            raise InputError(f"The scheduler needs an 'address' under [cluster], --address or {ADDRESS_VARIABLE}.")
        if placed.kind in ("slurm", "pbs") and (placed.workers is None or placed.memory is None):
            raise InputError(
                f"Jobs on {placed.kind} need 'workers' and 'memory' under [cluster], "
                'such as workers = 8 and memory = "4GB".'
            )
        return placed
