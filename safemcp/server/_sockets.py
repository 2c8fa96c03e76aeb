"""Holding each call to its own hosts, and recording them, when tools make their own sockets.

The kernel and the proxy hold the process to the hosts of all its tools. Within that, this is the library's check: an
audit hook sees each connection of Python's `socket` module, and a context variable says whose it is. Code that
connects in C passes it by, and so does a connection that is used again.
"""

import asyncio
import contextvars
import functools
import os
import socket
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from mcp.server.mcpserver.exceptions import ToolError

from safemcp.core.errors import AccessDenied
from safemcp.core.policy.hosts import authority, canonical_host, is_address, is_loopback
from safemcp.core.scope import Decision, Scope
from safemcp.core.text import printable

T = TypeVar("T")

# The scope of the running call, and whether it may make sockets.
_caller: contextvars.ContextVar[tuple[Scope, bool] | None] = contextvars.ContextVar("caller", default=None)
_learning = contextvars.ContextVar("learning", default=False)

# Libraries connect to an address. The proxy gives each allowed name one of its own, for good.
_names: dict[str, str] = {}


def watch_sockets() -> None:
    """For the rest of this process's life."""
    sys.addaudithook(_audit)


@contextmanager
def connecting_as(scope: Scope, *, sockets: bool) -> Iterator[None]:
    token = _caller.set((scope, sockets))
    try:
        yield
    except ToolError:
        raise
    except Exception as error:
        if (denial := _denial_behind(error)) and denial is not error:
            raise denial from None  # each library wraps it in an error of its own, which has no remedy
        raise
    finally:
        _caller.reset(token)


class _ThreadsWithContext(ThreadPoolExecutor):
    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return super().submit(contextvars.copy_context().run, functools.partial(function, *args, **kwargs))


def follow_into_threads() -> None:
    """asyncio looks names up in its default executor, which would forget whose call it is."""
    asyncio.get_running_loop().set_default_executor(_ThreadsWithContext())


def _denial_behind(error: BaseException | None) -> AccessDenied | None:
    seen = set()
    while error and id(error) not in seen:
        if isinstance(error, AccessDenied):
            return error
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.connect":
        _connecting(arguments[1])
    elif event in ("socket.getaddrinfo", "socket.gethostbyname") and arguments[0] and not _learning.get():
        _looking_up(*arguments[:2])


def _looking_up(written: str | bytes, port: object = None) -> None:
    host = _canonical(written)
    if is_address(host) or is_loopback(host):
        return
    if isinstance(port, int) and port and _caller.get():
        _require(host, port)  # now, since all that the proxy can say of a name is that it was not found
    token = _learning.set(True)
    with suppress(OSError, ValueError):
        _names[socket.gethostbyname(host)] = host
    _learning.reset(token)


def _connecting(address: Any) -> None:
    if isinstance(address, tuple):
        host = _canonical(address[0])
        _require(_names.get(host, host), address[1])
        return
    path = os.fsdecode(address if isinstance(address, str) else bytes(address))
    scope = _scope_for(path)
    scope.note(Decision("connect", path, True, "left to the broker, which allows a granted socket"))


def _require(host: str, port: int) -> None:
    where = authority(host, port)
    _scope_for(where).require("connect", where)


def _scope_for(where: str) -> Scope:
    """That of the running call, if it may make a connection at all."""
    caller = _caller.get()
    if caller is None:
        reason = f"the connection to {printable(where)} comes from a thread that belongs to no call"
        remedy = "The tool's author can start the thread's work with contextvars.copy_context().run."
        raise AccessDenied("undeclared", reason, remedy, resource=where, rule="outside any call")
    scope, sockets = caller
    if refusal := scope.rules.effect_refusal("connect", where):
        scope.refuse("connect", refusal)
    if not sockets:
        reason = f"this tool may not make its own connection to {printable(where)}"
        remedy = "Its author can declare sockets=True."
        scope.refuse("connect", AccessDenied("undeclared", reason, remedy, resource=where, rule="no sockets"))
    return scope


def _canonical(written: str | bytes) -> str:
    """What is no host stays as it is, for the scope to refuse."""
    text = written if isinstance(written, str) else bytes(written).decode(errors="replace")
    try:
        return canonical_host(text)
    except ValueError:
        return text
