"""Do a piece of reading once for all the scenarios of a study. Outside a `sharing` block, nothing is kept."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, cast

type Memo = dict[Hashable, Any]

_memo: ContextVar[Memo | None] = ContextVar("memo", default=None)


@contextmanager
def sharing(memo: Memo | None) -> Iterator[None]:
    """Keep the results of `shared` functions in `memo`, or else wherever they are kept already."""
    with _memo.set(_memo.get() if memo is None else memo):
        yield


def shared[**P, T](key: Callable[..., Hashable]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Let calls with the same `key` of their arguments share one result, which none of them may change."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def once(*args: P.args, **kwargs: P.kwargs) -> T:
            if (memo := _memo.get()) is None:
                return function(*args, **kwargs)
            if (own := (function, key(*args, **kwargs))) not in memo:
                memo[own] = function(*args, **kwargs)
            return cast(T, memo[own])

        return once

    return decorate
