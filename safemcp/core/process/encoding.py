"""Messages as bytes and descriptors, and back. No I/O happens here.

A message is a frozen dataclass, and travels as JSON. The sender may be running hostile code, so a message is accepted
only if it is of a kind that the receiver expects, and each field has the type that the class declares.
"""

import dataclasses
import json
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, dataclass_transform

M = TypeVar("M")

# Makes a field's value from what JSON gave and from the descriptors that came along. Raises for the wrong type.
_Reader = Callable[[Any, Sequence[int]], Any]

_readers: dict[object, _Reader] = {}


class BadMessage(ValueError):
    pass


@dataclasses.dataclass(frozen=True)
class Descriptor:
    """A field that is passed to the other process. The sender keeps its own; the receiver must close the copy."""

    fd: int


@dataclass_transform(frozen_default=True)
def message(cls: type[M]) -> type[M]:
    """Declare a kind of message. Its reader is built now, and not by every forked child that receives one."""
    cls = dataclasses.dataclass(frozen=True)(cls)
    _reader(cls)
    return cls


def encode(value: object) -> tuple[bytes, list[int]]:
    fds: list[int] = []

    def plain(part: object) -> object:
        if isinstance(part, Descriptor):
            fds.append(part.fd)
            return len(fds) - 1
        if dataclasses.is_dataclass(part):
            return vars(part)
        raise TypeError(f"A message cannot hold a {type(part).__name__}.")

    return json.dumps([type(value).__name__, value], default=plain).encode(), fds


def decode(data: bytes, fds: Sequence[int], kinds: Sequence[type[M]]) -> M:
    try:
        name, fields = json.loads(data)
        [kind] = [kind for kind in kinds if kind.__name__ == name]
        decoded: M = _readers[kind](fields, fds)
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise BadMessage(f"not one of {', '.join(kind.__name__ for kind in kinds)}") from error
    return decoded


def _reader(hint: Any) -> _Reader:
    if hint not in _readers:
        _readers[hint] = _build_reader(hint)
    return _readers[hint]


def _build_reader(hint: Any) -> _Reader:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return lambda value, fds: value
    if hint is Descriptor:
        return lambda value, fds: Descriptor(fds[_exactly(int, value)])
    if hint is float:
        return lambda value, fds: value if type(value) is int else _exactly(float, value)
    if hint in (str, int, bool):
        return lambda value, fds: _exactly(hint, value)
    if origin in (types.UnionType, typing.Union):  # only `X | None`
        [inner] = [_reader(argument) for argument in arguments if argument is not types.NoneType]
        return lambda value, fds: None if value is None else inner(value, fds)
    if origin is dict:  # JSON's keys are text already
        inner = _reader(arguments[1])
        return lambda value, fds: {key: inner(item, fds) for key, item in _exactly(dict, value).items()}
    if origin is tuple and arguments[-1] is Ellipsis:
        inner = _reader(arguments[0])
        return lambda value, fds: tuple([inner(item, fds) for item in _exactly(list, value)])
    if origin is tuple:
        each = [_reader(argument) for argument in arguments]
        return lambda value, fds: tuple([r(item, fds) for r, item in zip(each, _exactly(list, value), strict=True)])
    fields = {name: _reader(inner) for name, inner in typing.get_type_hints(hint).items()}
    return lambda value, fds: hint(**{name: read(value[name], fds) for name, read in fields.items()})


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(f"not {kind.__name__}")
    return value
