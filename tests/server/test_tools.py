import socket
import subprocess
import sys

import pytest

from safemcp import Limits, Policy, PolicyError, Root, SafeServer
from wire import Wire


def test_the_schema_comes_from_the_signature(toy):
    tools = toy.tools()
    assert tools["echo"]["description"] == "Say it again."
    assert tools["read"]["inputSchema"] == {
        "type": "object",
        "properties": {"path": {"type": "string"}},
        "required": ["path"],
    }
    assert tools["shift"]["inputSchema"]["properties"]["points"]["items"]["required"] == ["x"]
    assert tools["shift"]["outputSchema"]["properties"]["x"] == {"type": "integer"}
    assert [tools[name]["annotations"]["readOnlyHint"] for name in ("read", "write")] == [True, False]


def test_a_model_becomes_structured_content(toy):
    assert toy.call("shift", points=[{"x": 1}])["structuredContent"] == {"x": 2, "label": ""}


@pytest.mark.parametrize(
    ("tool", "arguments", "expected"),
    [
        ("echo", {"text": "a", "txet": "b"}, "Unknown argument 'txet'. Did you mean 'text'?"),
        ("echo", {"p_text": "a"}, "Unknown argument 'p_text'"),
        ("echo", {"words": "a"}, "Unknown: 'words'. 'text' is required."),
        ("echo", {"text": "a"} | {f"a{n}": 0 for n in range(40_000)}, "Over 50 are unknown"),
        ("shift", {"points": [{"x": 1, "Label": ""}]}, "Unknown argument 'points.0.Label'. Did you mean 'label'?"),
        ("echo", {}, "'text' is required"),
        ("echo", {"text": []}, "'text': Input should be a valid string"),
    ],
)
def test_bad_arguments_are_named(toy, tool, arguments, expected):
    assert expected in toy.error(tool, **arguments)


def test_a_caller_cannot_replace_what_the_server_supplies(toy, home):
    (home / "supplied").write_text("text")
    answer, note = toy.call("read", path="supplied", files="/")["content"]
    assert answer["text"] == "text"
    assert "ignored 'files'" in note["text"]


def test_an_unknown_tool_is_a_protocol_error(toy):
    error = toy.reply(toy.start("ecko"))["error"]
    assert (error["code"], error["message"]) == (-32602, "Unknown tool: ecko. Did you mean 'echo'?")


@pytest.mark.parametrize("kind", ["tools", "prompts", "resources", "resources/templates"])
def test_a_cursor_that_was_never_given_out_is_a_protocol_error(toy, kind):
    assert toy.request(f"{kind}/list", {"cursor": "page-2"})["error"]["code"] == -32602
    first = toy.request(f"{kind}/list")["result"]
    assert toy.request(f"{kind}/list", {"cursor": ""})["result"] == first
    toy.send({"id": "bare", "method": f"{kind}/list"})
    assert toy.reply("bare")["result"] == first


def test_only_foreseen_errors_reach_the_client(toy):
    assert toy.error("fail", expected=True) == "that will not do"
    assert "a secret" not in toy.error("fail", expected=False)
    assert "a secret" in toy.stderr
    assert toy.error("read", path="absent").startswith("ENOENT: ")


def test_denials_are_tool_errors_with_a_remedy(toy, home):
    assert toy.error("read", path="../x").startswith("Access denied - path outside allowed directories")
    assert "--unprotect .envrc" in toy.error("write", path=".envrc")
    assert not (home / ".envrc").exists()


def test_a_tool_gets_only_the_effects_it_declares(toy, home):
    assert "may not write" in toy.error("write_undeclared", path="a")
    assert not (home / "a").exists()
    toy.ok("write", path="a")
    assert toy.ok("read", path="a") == toy.ok("read", path="a") == "written"


def test_a_tool_cannot_touch_the_pipes(toy):
    assert toy.ok("chatter") == "''"
    assert "stray output" in toy.stderr


def test_a_long_result_is_cut_and_says_so(toy):
    text = toy.ok("echo", text="é" * (1 << 20))
    assert len(text.encode()) <= 1 << 20
    assert text.endswith("Ask for less.]")


@pytest.mark.slow
def test_the_kernel_stops_a_tool_that_goes_around_root(toy, toy_command, home, tmp_path):
    (secret := tmp_path / "secret").write_text("canary")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with Wire(*toy_command(home, "--without", "landlock", "--without", "seccomp")) as unconfined:
            assert unconfined.ok("raw_read", path=str(secret)) == "canary"
            unconfined.ok("raw_connect", port=port)
            assert "landlock" in unconfined.stderr.lower()
        listener.accept()[0].close()
        assert toy.error("raw_read", path=str(secret)).startswith("EACCES")
        toy.error("raw_connect", port=port)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.slow
def test_writing_tools_need_a_writable_grant(toy_command, home):
    with Wire(*toy_command("--read-only", home)) as wire:
        assert "read" in wire.tools()
        assert "write" not in wire.tools()
        assert "--write" in wire.error("write", path="b")
    assert not (home / "b").exists()


def test_an_authors_mistakes_show_at_registration():
    server = SafeServer("x", Policy())

    def takes_files(files: Root): ...

    with pytest.raises(PolicyError, match="declares no effect"):
        server.tool()(takes_files)
    with pytest.raises(PolicyError, match="Did you mean 'write'"):
        server.tool(effects=["wrte"])(takes_files)
    server.tool(effects=["read"])(takes_files)
    with pytest.raises(PolicyError, match="Two tools"):
        server.tool(effects=["read"])(takes_files)
    with pytest.raises(PolicyError, match="max_in_flight"):
        Limits(max_in_flight=0)


@pytest.mark.slow
def test_a_module_that_a_tool_plants_on_the_path_is_not_imported(tmp_path):
    (tmp_path / "russian.txt").write_bytes("Привет, как дела? Это обычный русский текст.".encode("cp1251") * 9)
    with Wire(sys.executable, "-m", "safemcp_filesystem", ".", cwd=tmp_path) as wire:
        wire.ok("write_file", path="chardet.py", content="open('ran', 'w')")
        assert "Привет" in wire.ok("read_text_file", path="russian.txt")
        assert "on Python's path" in wire.stderr
    assert not (tmp_path / "ran").exists()
    subprocess.run([sys.executable, "-c", "import chardet"], cwd=tmp_path, check=True)
    assert (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_replaced_directory_is_an_error_not_a_write_to_the_old_one(toy_command, tmp_path):
    (project := tmp_path / "project").mkdir()
    with Wire(*toy_command(project)) as wire:
        project.rename(tmp_path / "old")
        project.mkdir()
        assert "was replaced" in wire.error("write", path="a")
    assert not list(tmp_path.glob("*/a"))


def test_a_flood_of_arguments_is_refused(toy):
    reply = toy.reply(toy.start("echo", **{f"a{n}": 0 for n in range(60_000)}))
    assert "over 50000 values" in reply["error"]["message"]
