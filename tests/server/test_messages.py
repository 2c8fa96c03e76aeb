"""A message of very many values is refused before it is parsed. Text that only looks like that is not."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safemcp.server import _jsonrpc
from wire import Wire

SIZE = 30_000_000
FLOODS = {
    "nested lists of objects": lambda: b",".join([b"[" + b"{}," * 999 + b"{}]"] * (SIZE // 3002)),
    "keys": lambda: b"{" + b",".join(b'"%d":0' % number for number in range(SIZE // 12)) + b"}",
    "strings": lambda: b'"ab",' * (SIZE // 5) + b"0",
    "numbers": lambda: b"1.5," * (SIZE // 4) + b"0",
    "towers": lambda: b",".join([b"[" * 100 + b"]" * 100] * (SIZE // 201)),
    "after an escaped backslash": lambda: b'"\\\\",' + b"[]," * (SIZE // 3) + b"0",
}


def peak_memory(wire):
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{wire.process.pid}/status").read_text())[1]) << 10


@pytest.mark.slow
def test_a_flood_of_values_is_refused_in_bounded_memory(toy_command, home):
    with Wire(*toy_command(home)) as wire:
        before = peak_memory(wire)
        for name, values in FLOODS.items():
            wire.write(b'{"jsonrpc":"2.0","id":"flood","method":"ping","params":{"a":[' + values() + b"]}}\n")
            assert "over 250000 values" in wire.reply("flood")["error"]["message"], name
            assert peak_memory(wire) - before < 4 * SIZE, name
        assert wire.ok("echo", text="alive") == "alive"


@pytest.mark.parametrize("unit", ["[{},", '{"a":["b",{}]},', '\\",[{', "\\"])
def test_brackets_and_commas_in_text_do_not_count(toy, unit):
    text = unit * (1_000_000 // len(unit))
    assert toy.ok("echo", text=text) == text


def separators(value):
    if not isinstance(value, dict | list):
        return 0
    return max(len(value), 1) + sum(map(separators, value.values() if isinstance(value, dict) else value))


TEXT = st.text('\\"[{,a\n', max_size=8)
VALUES = st.recursive(TEXT | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


@pytest.mark.slow
@given(st.lists(VALUES), st.integers(1, 9))
def test_the_count_is_exact_wherever_the_pieces_end(value, piece):
    raw = json.dumps(value).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_jsonrpc, "_SCAN", piece)
        for limit, over in ((separators(value) - 1, True), (separators(value), False)):
            patch.setattr(_jsonrpc, "_MAX_VALUES", limit)
            assert _jsonrpc.has_too_many_values(raw) == over
