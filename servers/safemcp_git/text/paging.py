"""Cutting a result to the size that the operator allows."""

from typing import Protocol

from safemcp import ToolError
from safemcp_git.text.spelling import decode

_RESERVED = 400  # for a heading and the notice
_UTF8_CONTINUATION = range(0x80, 0xC0)


class _Limited(Protocol):
    max_output: int


def page(repo: _Limited, content: str | bytes, offset: int = 0, *, more: bool = False) -> str:
    """As much as fits from byte `offset` on, in whole lines if it can. `more` says that `content` was itself cut."""
    data = (decode(content) if isinstance(content, bytes) else content).encode("utf-8", "backslashreplace")
    if offset < 0 or offset > len(data):
        raise ToolError(f"offset {offset} is outside the output, which has {len(data)} bytes.")
    end = offset + max(repo.max_output - _RESERVED, repo.max_output // 4, 4)
    if end >= len(data) and not more:
        return data[offset:].decode("utf-8", "ignore")
    end = data.rfind(b"\n", offset, end) + 1 or min(end, len(data))
    while end < len(data) and data[end] in _UTF8_CONTINUATION:
        end -= 1
    text = data[offset:end].decode("utf-8", "ignore").removesuffix("\n")
    return f"{text}\n[Cut. For the rest, repeat the call with offset={end}.]"
