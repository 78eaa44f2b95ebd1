"""A scheduler that someone else started."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from distributed import Client, Security

from fipsdask.errors import ClusterError, InputError


def security_from(ca: Path, cert: Path, key: Path) -> Security:
    """Return TLS in which every role has this certificate."""
    for path in (ca, cert, key):
        if not (path.is_file() and os.access(path, os.R_OK)):
            raise InputError(f"The TLS file {path} cannot be read. Check its path and its permissions.")
    roles = ("client", "scheduler", "worker")
    own = {f"tls_{role}_{part}": str(path) for role in roles for part, path in (("cert", cert), ("key", key))}
    return Security(require_encryption=True, tls_ca_file=str(ca), **own)


@contextmanager
def connected(address: str, tls_files: Sequence[Path] = ()) -> Iterator[Client]:
    """Give a client, and leave the cluster running afterwards. Without `tls_files`, Dask's own settings apply."""
    security = security_from(*tls_files) if tls_files else Security()
    try:
        has_certificate = security.get_connection_args("client")["ssl_context"] is not None
    except OSError as error:
        raise InputError(
            f"The TLS files cannot be used: {error}. Give an authority's certificate, and a certificate with its own "
            "key, all as PEM."
        ) from None
    if "://" not in address:
        address = f"{'tls' if has_certificate else 'tcp'}://{address}"
    if address.startswith("tls://") and not has_certificate:
        raise InputError(f"The scheduler at {address} needs 'tls_ca', 'tls_cert' and 'tls_key' under [cluster].")
    if address.startswith("tcp://") and security.require_encryption:
        raise InputError(f"TLS is asked for, but {address} is not encrypted. Give a tls:// address, or no TLS files.")
    try:
        client = Client(address, security=security)
    except OSError as error:
        raise ClusterError(
            f"Cannot connect to the scheduler at {address}: {error.__cause__ or error}. "
            "Check that it is running, and that it and this run have the same TLS certificates or none."
        ) from None
    try:
        yield client
    finally:
        client.close()
