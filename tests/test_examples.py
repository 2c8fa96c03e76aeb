import base64
import subprocess
import sys
from pathlib import Path

import pytest

import loopback
from waiting import eventually
from wire import Wire

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/plan.md").write_text("ship it")
    return tmp_path / "notes"


@pytest.mark.slow
def test_root_in_an_existing_server(notes):
    (notes.parent / "secret").write_text("canary")
    (notes / "link").symlink_to("../secret")
    with Wire(sys.executable, EXAMPLES / "existing_server.py", notes) as wire:
        assert wire.ok("read_doc", name="plan.md") == "ship it"
        for name in ("../secret", "link", str(notes.parent / "secret")):
            assert (notes / name).read_text() == "canary"
            assert "canary" not in wire.error("read_doc", name=name)


def test_the_notes_server(notes):
    assert len((EXAMPLES / "notes_server.py").read_text().splitlines()) < 30
    with Wire(sys.executable, EXAMPLES / "notes_server.py", notes) as wire:
        wire.ok("save_note", name="plan", text="test it")
        assert wire.ok("read_note", name="plan") == "test it"
        assert "Access denied" in wire.error("save_note", name="../escape", text="x")
    assert [path.name for path in notes.parent.rglob("*.md")] == ["plan.md"]


@pytest.mark.slow
def test_a_tool_allowed_one_host():
    found = 200, {}, b'{"info": {"version": "1.2"}}'
    with loopback.web(lambda request: found) as other:
        pages = {"/pypi/here/json": found, "/pypi/moved/json": (302, {"Location": other.url}, b"")}
        with (
            loopback.web(lambda request: pages.get(request.path)) as index,
            Wire(sys.executable, EXAMPLES / "one_host.py", index.url) as wire,
        ):
            assert wire.ok("latest_version", package="here") == "1.2"
            assert "404" in wire.error("latest_version", package="absent")
            assert f"host not allowed: {other.host}" in wire.error("latest_version", package="moved")
        assert other.connections == 0


@pytest.mark.slow
def test_an_isolated_tool_runs_a_payload_and_gets_nowhere(notes):
    def encoded(code):
        return base64.b64encode(code.encode()).decode()

    with loopback.tcp(loopback.echo) as listener, Wire(sys.executable, EXAMPLES / "isolated_exec.py", notes) as wire:
        payloads = [
            f"print(open('{notes}/plan.md').read())",
            f"open('{notes}/written', 'w')",
            f"import subprocess; subprocess.run(['touch', '{notes}/touched'])",
            f"import socket; socket.create_connection(('127.0.0.1', {listener.port}))",
        ]
        assert wire.ok("evaluate", payload=encoded("import fractions; print(fractions.Fraction(6, 8))")) == "3/4\n"
        assert wire.ok("read_note", name="plan") == "ship it"
        for code in payloads:
            assert "PermissionError" in wire.error("evaluate", payload=encoded(code))
        assert (len(list(notes.iterdir())), listener.connections) == (1, 0)
        subprocess.run([sys.executable, "-c", "\n".join(payloads)], check=True, capture_output=True)
        eventually(lambda: (len(list(notes.iterdir())), listener.connections) == (3, 1))


@pytest.mark.slow
def test_the_server_in_the_guide(tmp_path):
    source = (EXAMPLES.parent / "docs/authors.md").read_text().split("```python\n")[2].partition("```")[0]
    (tmp_path / "mirror").mkdir()
    with loopback.web(lambda request: (200, {}, b"{}")) as index:
        (tmp_path / "mirror.py").write_text(source.replace("https://", "http://").replace("example.org", index.host))
        with Wire(sys.executable, tmp_path / "mirror.py", tmp_path / "mirror", "--allow-host", index.host) as wire:
            wire.ok("save", package="a")
    assert (tmp_path / "mirror/a.json").read_text() == "{}"


@pytest.mark.slow
def test_the_sqlite_server(tmp_path):
    source = (EXAMPLES / "sqlite_server.py").read_text()
    (tmp_path / "unhardened.py").write_text(source.replace("\nharden(", "\n("))
    for script, escapes in ((EXAMPLES / "sqlite_server.py", False), (tmp_path / "unhardened.py", True)):
        with Wire(sys.executable, script, tmp_path / f"{script.stem} #1.db") as wire:
            for sql in ("PRAGMA journal_mode=wal", "CREATE TABLE fruit (name)", "INSERT INTO fruit VALUES ('pear')"):
                wire.ok("execute", sql=sql)
            assert "readonly" in wire.error("query", sql="DELETE FROM fruit")
            assert wire.ok("query", sql="SELECT * FROM fruit") == "('pear',)"
            wire.call("query", sql=f"VACUUM INTO '{tmp_path}/copy.db'")
        assert (tmp_path / "copy.db").exists() == escapes
