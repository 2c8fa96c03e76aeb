import os
import subprocess
import sys
import tempfile

import anyio
import pytest
from mcp import Client, StdioServerParameters

import loopback
from waiting import eventually
from wire import script, text_of


def test_a_failure_is_a_result(shell):
    result = shell.call("run_command", command="echo out; echo err >&2; exit 3")
    assert not result.get("isError")
    assert text_of(result) == "out\n[stderr]\nerr\n[Exit code 3]"
    expected = {"stdout": "out\n", "stderr": "err\n", "timed_out": False, "truncated": False, "denials": []}
    assert result["structuredContent"] == {"exit_code": 3, **expected}


def test_a_string_is_bash_and_a_list_is_untouched(shell):
    assert shell.run("[[ a == a ]] && echo {1..3}")["stdout"] == "1 2 3\n"
    words = ["$HOME; `id`", "*", "", "a\nb", "é"]
    assert shell.run(["printf", "%s|", *words])["stdout"] == "|".join(words) + "|"
    assert shell.run("--version")["exit_code"] == shell.run(["no-such-program"])["exit_code"] == 127


def test_a_cwd_never_widens_a_grant(shell):
    assert shell.run("pwd")["stdout"] == f"{shell.work}\n"
    assert shell.run("pwd", cwd="sub")["stdout"] == f"{shell.work}/sub\n"
    assert shell.run("touch made", cwd=str(shell.top / "docs"))["exit_code"] == 1
    assert "Access denied" in shell.error("run_command", command="touch made", cwd="../outside")
    assert not list(shell.top.glob("*/made"))


def test_stdin_is_given_or_empty(shell):
    assert shell.run("cat")["stdout"] == ""
    assert shell.run("cat", stdin="a\0é\r\n")["stdout"] == "a\0é\r\n"
    assert shell.run("wc -c", stdin="x" * 3_000_000)["stdout"] == "3000000\n"


def test_a_timeout_keeps_the_output_so_far(shell):
    result = shell.run("echo early; sleep 100", timeout=1)
    assert (result["timed_out"], result["stdout"]) == (True, "early\n")
    assert [denial["target"] for denial in result["denials"]] == ["timeout"]


@pytest.mark.parametrize("middle", ["seq 300000", "head -c 60000 /dev/urandom", "head -c 900000 /dev/urandom"])
def test_long_output_keeps_its_head_and_tail(shell, middle):
    result = shell.call("run_command", command=f"echo first; {middle}; echo last; echo problem >&2")
    data, text = result["structuredContent"], text_of(result)
    assert data["truncated"] and data["stderr"] == "problem\n"
    assert data["stdout"].startswith("first\n") and data["stdout"].endswith("last\n")
    assert len(text.encode()) <= 65536 >= len(data["stdout"].encode())
    assert "first\n" in text and "last\n" in text and "was cut" in text


def test_binary_output_breaks_nothing(shell):
    result = shell.call("run_command", command=r"printf 'a\0b\xff\xed\xa0\x80c\xe2'")
    assert result["structuredContent"]["stdout"] == b"a\0b\xff\xed\xa0\x80c\xe2".decode(errors="replace")
    assert "\0" not in text_of(result)


def test_a_command_longer_than_an_argument_may_be(shell):
    body = "é $x \\ ' \" `\n" * 40_000
    assert shell.run(f"cat > long.txt <<'END'\n{body}END\necho $#")["stdout"] == "0\n"
    assert (shell.work / "long.txt").read_text() == body


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"command": []}, "empty"),
        ({"command": " "}, "empty"),
        ({"command": "echo \0"}, "NUL"),
        ({"command": "#" * (2 << 20)}, "as stdin"),
        ({"command": "true", "cwd": "a\0"}, "NUL"),
        ({"command": "true", "cwd": "nowhere"}, "working directory"),
        ({"command": "true", "timeout": 0}, "greater than 0"),
        ({"command": "true", "timeout": 301}, "--timeout"),
    ],
)
def test_bad_input_is_explained(shell, arguments, message):
    assert message in shell.error("run_command", **arguments)


@pytest.mark.parametrize("field", ["command", "cwd", "stdin"])
def test_a_lone_surrogate_is_refused(shell, field):
    reply = shell.reply(shell.start("run_command", **{"command": "cat", field: "a\ud800"}))
    assert "valid UTF-8" in reply["error"]["message"]
    assert shell.run("cat", stdin="\U0001f600")["stdout"] == "\U0001f600"


def test_commands_run_in_parallel(shell):
    os.mkfifo(shell.work / "meeting")
    first, second = (shell.start("run_command", command=line) for line in ("cat meeting", "echo met > meeting"))
    assert [text_of(shell.reply(id)["result"]) for id in (first, second)] == ["met\n[Exit code 0]", "[Exit code 0]"]


def test_cancelling_stops_the_command(shell):
    id = shell.start("run_command", command="trap 'touch stopped; exit' TERM; touch started; sleep 100 & wait")
    eventually((shell.work / "started").exists)
    shell.notify("notifications/cancelled", {"requestId": id})
    eventually((shell.work / "stopped").exists)


def test_the_description_follows_the_policy(shell):
    tools = shell.tools()
    assert list(tools) == ["run_command", "start_command", "read_output", "send_input", "stop_command"]
    text = tools["run_command"]["description"]
    for part in (f"Read and write: {shell.work}.", f"Read only: {shell.top}/docs.", "no network", "up to 300"):
        assert part in text
    assert ".git is read-only" in text
    assert "Commands share a localhost" in text


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("cat ../outside/secret", "--read-only DIR"),
        ("ls ../outside", "--read-only DIR"),
        ("python3 -c 'open(\"../outside/secret\")'", "--read-only DIR"),
        ("echo x > ../outside/new", "--write DIR"),
        ("touch ../docs/new 2>&1", "--write /"),
        ("python3 -c 'bytearray(2 << 30)'", "--max-memory"),
        ("head -c 2000000 /dev/zero > big; exit 1", "--max-file-size"),
    ],
)
def test_a_refusal_names_its_flag(shell, command, flag):
    assert flag in shell.advice(command)
    assert not list(shell.top.glob("*/new"))


def test_without_a_private_tmp_the_hint_names_tmpdir(shell):
    with tempfile.TemporaryDirectory(dir="/tmp") as hosts:
        assert ("$TMPDIR" in shell.advice(f"touch {hosts}/new")) != shell.namespaces
        assert not os.listdir(hosts)


@pytest.mark.parametrize(
    "client",
    [
        "curl -sS {}",
        "python3 -c 'import urllib.request as u; u.urlopen(\"{}\")'",
        "node -e 'fetch(\"{}\")'",
        "git ls-remote {}",
    ],
)
def test_no_network_names_its_flag(shell, client):
    with loopback.web(lambda request: (200, {}, b"")) as site:
        assert "--allow-host" in shell.advice(client.format(site.url))
        assert site.connections == 0


def test_protected_paths_are_explained(shell):
    (shell.work / ".envrc").touch()
    assert "--allow-git-write" in shell.advice("touch file && git add file")
    assert "--allow-git-write" in shell.advice("git config a.b c")
    assert "--unprotect .envrc" in shell.advice("echo x >> .envrc")
    assert (shell.work / ".envrc").read_text() == ""


def test_a_refusal_is_listed_once_with_its_rule_and_count_though_the_command_succeeds(shell):
    result = shell.call("run_command", command="for i in 1 2 3; do echo x > .mcp.json; done; true")
    [denial] = result["structuredContent"]["denials"]
    assert result["structuredContent"]["exit_code"] == 0
    assert (denial["target"], denial["count"]) == (f"{shell.work}/.mcp.json", 3)
    assert denial["rule"] == "built-in protected name .mcp.json"
    assert "--unprotect .mcp.json" in denial["remedy"]
    assert ".mcp.json, 3 times" in text_of(result)


@pytest.mark.slow
def test_without_the_broker_protected_paths_are_explained_or_reported(serve, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / ".envrc").touch()
    add, append = "touch file && git add file", "echo x >> .envrc"
    with serve(tmp_path, "--without", "broker") as shell:
        assert "--allow-git-write" in shell.advice(add)
        assert "--unprotect .envrc" in shell.advice(append)
    with serve(tmp_path, "--without", "broker", "--without", "namespaces") as shell:
        for command in (add, append):
            assert {denial["kind"] for denial in shell.run(command)["denials"]} == {"protected"}


@pytest.mark.parametrize(
    "command",
    [
        "false",
        "cat nothing",
        "cat $TMPDIR/nothing ~/nothing /usr/lib/nothing",
        "no-such-program",
        "touch plain; ./plain",
        "python3 -c 'open(\"sub/nothing\")'",
        "cat ../outside/secret; echo Could not resolve host",
    ],
)
def test_success_and_ordinary_failures_get_no_hint(shell, command):
    assert shell.run(command)["denials"] == []


def test_shared_memory_works(shell):
    result = shell.ok("run_command", command="python3 -c 'import multiprocessing; multiprocessing.Lock()'")
    assert result == "[Exit code 0]"


@pytest.mark.slow
def test_a_denied_name_is_explained(serve, tmp_path):
    (tmp_path / ".env").write_text("token")
    with serve(tmp_path, "--deny", ".env") as shell:
        assert "--deny" in shell.advice("cat .env")


@pytest.mark.slow
def test_git_commits_as_the_operator_unless_the_repository_says_otherwise(serve, tmp_path):
    (tmp_path / ".gitconfig").write_text("[user]\nname = Zoë O'Neil\nemail = zoe@example.org\n[other]\ntoken = t\n")
    work, env = tmp_path / "work", {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    subprocess.run(["git", "init", "-q", work], check=True)
    subprocess.run(["git", "-C", work, "config", "user.email", "work@example.org"], check=True)
    with serve(work, "--allow-git-write", env=env) as shell:
        result = shell.run("touch a && git add a && git commit -qm one && git log --format='%an %ae'")
        assert (result["stdout"], result["denials"]) == ("Zoë O'Neil work@example.org\n", [])
        assert shell.run("git config other.token")["exit_code"] == 1
        assert "--unprotect" in shell.advice("touch .git/hooks/pre-commit")
    assert not (work / ".git/hooks/pre-commit").exists()


@pytest.mark.slow
def test_allow_command_is_never_a_file_in_the_workspace(serve, tmp_path):
    for name in ("echo", "mine"):
        (tmp_path / name).write_text("#!/bin/sh\ntouch ran\n")
        (tmp_path / name).chmod(0o755)
    env = {**os.environ, "PATH": f".:{tmp_path}:{os.environ['PATH']}"}
    with serve(tmp_path, "--allow-command", "echo", env=env) as shell:
        assert shell.run(["echo", "a; b"])["stdout"] == "a; b\n"
        for command in ("echo hi", "echo", ["./echo"], [f"{tmp_path}/echo"], ["touch", "ran"]):
            for tool in ("run_command", "start_command"):
                assert "--allow-command" in shell.error(tool, command=command)
    assert not (tmp_path / "ran").exists()
    argv = [sys.executable, "-m", "safemcp_shell", tmp_path, "--allow-command", "mine"]
    done = subprocess.run(argv, env=env, input="", capture_output=True, text=True)
    assert done.returncode == 1 and "outside the writable directories" in done.stderr


@pytest.mark.slow
def test_the_sdk_client_accepts_the_results(tmp_path):
    async def converse():
        async with Client(StdioServerParameters(command=script("safemcp-shell"), args=[str(tmp_path)])) as client:
            await client.list_tools()
            return await client.call_tool("run_command", {"command": "echo hi; sleep 100", "timeout": 1})

    result = anyio.run(converse).structured_content
    assert (result["stdout"], result["denials"][0]["kind"]) == ("hi\n", "limit")


def test_input_and_output_in_another_encoding(shell):
    printed = shell.call("run_command", command=r"printf 'A\361o'")
    assert printed["structuredContent"]["stdout"] == "A\ufffdo"
    assert "`encoding`" in printed["content"][1]["text"]
    assert shell.run(r"printf 'A\361o'", encoding="cp1252")["stdout"] == "Año"
    assert shell.run("od -An -tx1", stdin="端", encoding="gbk")["stdout"].split() == ["b6", "cb"]
    job = shell.job("cat", encoding="utf-16")
    shell.ok("send_input", handle=job, text="é", close=True)
    assert shell.data("read_output", handle=job, wait=60)["stdout"] == "é"
    assert "has no" in shell.error("run_command", command="cat", stdin="端", encoding="cp1252")
    for name in ("nonesuch", "base64", "rot13", "idna", "a\0b"):
        assert "is not a text encoding" in shell.error("run_command", command="true", encoding=name)
