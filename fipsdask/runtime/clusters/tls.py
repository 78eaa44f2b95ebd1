"""Keep one broken TLS connection from breaking the others.

OpenSSL has one queue of errors for each thread, and Python leaves a failed system call in it (python/cpython#148594).
Dask serves all of a process's connections from one thread. So after a write to a worker that has gone, the next wait on
any healthy connection raises that worker's BrokenPipeError, and the scheduler loses its client and its other workers.
"""

import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any

from tornado.iostream import SSLIOStream


def _clear_errors() -> None:
    # Python offers no call for this, but it empties the queue when it refuses a list of ciphers.
    with suppress(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no such cipher")


def _with_own_errors[T](transfer: Callable[[SSLIOStream, Any], T]) -> Callable[[SSLIOStream, Any], T]:
    @wraps(transfer)
    def tried_twice(stream: SSLIOStream, buffer: Any) -> T:
        try:
            return transfer(stream, buffer)
        except OSError:
            _clear_errors()
        try:
            return transfer(stream, buffer)  # the queue is empty, so an error now is this connection's own
        finally:
            _clear_errors()

    return tried_twice


@cache
def isolate_tls_errors() -> None:
    """From now on, let each of this process's TLS connections fail only by its own errors."""
    for name in ("read_from_fd", "write_to_fd"):
        setattr(SSLIOStream, name, _with_own_errors(getattr(SSLIOStream, name)))
