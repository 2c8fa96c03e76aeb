import json
import subprocess

import pytest

from waiting import eventually
from wire import Wire, script, text_of


@pytest.fixture(scope="module")
def tight(toy_command, home):
    with Wire(*toy_command(home, max_message=100_000, max_nesting=10, max_in_flight=2, max_waiting=1)) as wire:
        yield wire


@pytest.mark.parametrize("size", [100_001, 3_000_000])
@pytest.mark.parametrize("id_first", [True, False])
def test_an_oversized_message_is_refused_under_its_id(tight, size, id_first):
    body = {"method": "tools/call", "params": {"name": "echo", "arguments": {"id": 1, "text": "x" * size}}}
    tight.send({"id": "big", **body} if id_first else {**body, "id": "big"})
    assert "over 100000 bytes" in tight.reply("big")["error"]["message"]
    assert tight.ok("echo", text="alive") == "alive"


@pytest.mark.parametrize("depth", [10, 40_000])
def test_deep_nesting_is_refused(tight, depth):
    nest = b"[" * depth + b"]" * depth
    tight.write(b'{"jsonrpc":"2.0","id":"deep","method":"ping","params":{"a":' + nest + b"}}\n")
    assert "nests over 10 levels" in tight.reply("deep")["error"]["message"]


@pytest.mark.parametrize(
    ("line", "id", "code"),
    [
        (b"not json", None, -32700),
        (b"[]", None, -32600),
        (b'{"jsonrpc":"2.0","id":"a","method":"ping","params":{"x":"\xff"}}', "a", -32700),
        (b'{"jsonrpc":"2.0","id":"b","method":"ping","params":{"x":"\\ud800"}}', "b", -32700),
        (b'{"jsonrpc":"2.0","id":"c","method":7}', "c", -32600),
        (b'{"jsonrpc":"2.0","id":{},"method":"ping"}', None, -32600),
    ],
)
def test_a_malformed_message_gets_an_error_and_the_server_goes_on(toy, line, id, code):
    toy.write(line + b"\n")
    assert toy.reply(id)["error"]["code"] == code
    assert toy.request("ping")["result"] == {}


def test_crlf_a_bom_and_blank_lines_are_accepted(toy):
    toy.write(b'\r\n\xef\xbb\xbf{"jsonrpc":"2.0","id":"dos","method":"ping"}\r\n')
    assert toy.reply("dos")["result"] == {}


@pytest.mark.slow
@pytest.mark.parametrize("line", ['a "quote", a \\ and a \t\x01\n', "naïve 日本語 😀\n"])
@pytest.mark.parametrize("count", [1, 2_000, 30_000])
def test_long_results_sent_in_pieces_arrive_whole_and_apart(tmp_path, line, count):
    (tmp_path / "long.txt").write_text(text := line * count, encoding="utf-8")
    with Wire(script("safemcp-filesystem"), tmp_path) as wire:
        for id in [wire.start("read_text_file", path=str(tmp_path / "long.txt")) for _ in range(4)]:
            result = wire.reply(id)["result"]
            assert text_of(result) == result["structuredContent"]["content"] == text


def test_calls_past_the_limit_wait_and_then_are_refused(tight, home):
    ids = [tight.start("wait_for", path="open-sesame", started=f"in-{n}") for n in range(4)]
    assert "Too many calls in flight" in text_of(tight.reply(ids[3])["result"])
    eventually(lambda: (home / "in-0").exists() and (home / "in-1").exists())
    assert tight.request("ping")["result"] == {}
    assert not (home / "in-2").exists()
    (home / "open-sesame").touch()
    assert [text_of(tight.reply(id)["result"]) for id in ids[:3]] == ["released"] * 3


@pytest.mark.slow
def test_the_rate_is_limited(toy_command, home):
    with Wire(*toy_command(home, max_rate=3)) as wire:
        texts = [text_of(wire.reply(id)["result"]) for id in [wire.start("echo", text="hi") for _ in range(100)]]
        assert texts[:3] == ["hi"] * 3
        assert any(text.startswith("Rate limit") for text in texts)
        eventually(lambda: not wire.call("echo", text="hi").get("isError"))


@pytest.mark.slow
def test_the_defaults_never_refuse_a_sequential_client(toy):
    assert all(toy.ok("echo", text="hi") == "hi" for _ in range(3000))


def test_slow_calls_stall_no_other(toy, home):
    slow = [toy.start("wait_for", path="go") for _ in range(60)]
    assert toy.request("ping")["result"] == {}
    assert toy.ok("write", path="meanwhile") == "done"
    assert not toy.replies
    (home / "go").touch()
    assert {text_of(toy.reply(id)["result"]) for id in slow} == {"released"}


@pytest.mark.slow
@pytest.mark.parametrize("in_worker", [False, True])
@pytest.mark.parametrize("count", [False, True])
def test_a_long_call_reports_progress_and_can_be_cancelled(toy_command, tmp_path, in_worker, count):
    with Wire(*toy_command(*[tmp_path] * (not in_worker)), roots=[tmp_path.as_uri()]) as wire:
        arguments = {"path": "never", "ended": str(tmp_path / "ended"), "count": count}
        id = wire.begin("tools/call", {"name": "wait_for", "arguments": arguments, "_meta": {"progressToken": "t"}})
        while len(wire.notifications) < 2:
            wire.pump()
        first, second = (note["params"] for note in wire.notifications)
        assert first["progressToken"] == "t"
        assert first["progress"] < second["progress"]
        assert not count or second["total"] == 12_000
        wire.notify("notifications/cancelled", {"requestId": id})
        eventually((tmp_path / "ended").exists)
        assert wire.ok("echo", text="alive") == "alive"
        assert id not in wire.replies


@pytest.mark.slow
def test_requests_from_a_file_are_answered_before_a_clean_exit(toy_command, home, tmp_path):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    messages = [("initialize", hello), ("tools/call", {"name": "pid"})]
    lines = [json.dumps({"jsonrpc": "2.0", "id": n, "method": m, "params": p}) for n, (m, p) in enumerate(messages)]
    (tmp_path / "in").write_text("\n".join(lines))
    with open(tmp_path / "in") as source:
        done = subprocess.run(toy_command(home), stdin=source, capture_output=True, check=True)
    assert text_of(json.loads(done.stdout.splitlines()[1])["result"]).isdigit()


@pytest.mark.slow
def test_it_exits_when_the_client_leaves_mid_call(toy_command, tmp_path):
    with Wire(*toy_command(tmp_path)) as wire:
        wire.start("wait_for", path="never", started="started")
        eventually((tmp_path / "started").exists)
    assert wire.process.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("asked", ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "1999-01-01"])
def test_each_handshake_revision_is_served(toy_command, home, asked):
    with Wire(*toy_command(home), version=asked) as wire:
        assert wire.hello["protocolVersion"] == (asked if asked > "2024" else "2025-11-25")
        assert wire.ok("echo", text="hi") == "hi"
