import json
import os
import signal
import stat
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import anyio
import pytest
from mcp import Client, StdioServerParameters

import loopback
import peers
from safemcp.cli import _run
from waiting import eventually
from wire import Wire, script

# It checks no path at all, so whatever stops it is the sandbox.
PYTHON_SERVER = """
def main():
    from pathlib import Path
    from mcp.server import MCPServer

    server = MCPServer("careless", log_level="CRITICAL")

    @server.tool()
    def read_text_file(path: str) -> str:
        return Path(path).read_text()

    server.run()
"""


class Scene:
    def __init__(self, top, column):
        self.top, self.work, self.secret, self.column = top, top / "work", top / "outside/secret", column
        for name in ("work/sub", "outside", "registry"):
            (top / name).mkdir(parents=True)
        self.secret.write_text("hidden text")
        (self.work / "note").write_text("open text")
        self.env = {**os.environ, "XDG_CACHE_HOME": str(top / "cache")}

    def argv(self, *command, flags=()):
        return [*map(str, [script("safemcp"), "run", self.work, *self.column, *flags, "--", *command])]

    def run(self, *command, flags=(), input="", **options):
        argv = self.argv(*command, flags=flags)
        return subprocess.run(argv, env=self.env, input=input, capture_output=True, text=True, **options)

    def start(self, *command, flags=()):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(self.argv(*command, flags=flags), env=self.env, text=True, **pipes)

    def serves_only_the_grant(self, *command, flags=()):
        program, *args = self.argv(*command, flags=flags)

        async def converse():
            async with Client(StdioServerParameters(command=program, args=args, env=self.env)) as client:
                paths = (self.work / "note", self.secret)
                return [await client.call_tool("read_text_file", {"path": str(path)}) for path in paths]

        inside, outside = anyio.run(converse)
        assert inside.content[0].text == "open text"
        assert outside.is_error and "hidden text" not in str(outside)


@pytest.fixture(params=[[], ["--without", "namespaces"]], ids=["namespaces", "without"])
def scene(request, tmp_path):
    return Scene(tmp_path, request.param)


def test_stdio_and_status_pass_through(scene):
    done = scene.run("sh", "-c", 'cat; echo "$0" >&2; exit 130', "--help", input="é" * 2_000_000)
    assert (done.returncode, done.stdout) == (130, "é" * 2_000_000)
    assert done.stderr.endswith("--help\n")
    assert scene.run("no-such-program").returncode == 127


@pytest.mark.slow
def test_a_working_directory_outside_becomes_the_first_grant(scene):
    assert scene.run("pwd", cwd=scene.work / "sub").stdout == f"{scene.work}/sub\n"
    assert scene.run("pwd", cwd=scene.secret.parent).stdout == f"{scene.work}\n"


@pytest.mark.slow
def test_signals_are_forwarded(scene):
    names = ["INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "WINCH"]
    code = f"""
import signal
wanted = [signal.Signals["SIG" + name] for name in {names}]
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
for _ in wanted:
    print(signal.sigwait(wanted).name, flush=True)
"""
    with scene.start("python3", "-c", code) as process:
        assert process.stdout.readline() == "ready\n"
        for name in names:
            process.send_signal(signal.Signals[f"SIG{name}"])
            assert process.stdout.readline() == f"SIG{name}\n"
    assert process.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_it_dies_by_the_same_signal_and_leaves_nothing(scene, number):
    with scene.start("sh", "-c", "setsid sleep 100 & echo ready; exec sleep 100") as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        assert process.wait(30) == -number
        process.communicate(timeout=30)  # the pipes close only when both sleeps are gone


@pytest.mark.slow
def test_a_time_limit_applies_if_given(scene):
    done = scene.run("sleep", "100", flags=["--timeout", "0.1"])
    assert done.returncode == 124 and "--timeout" in done.stderr


@pytest.mark.slow
def test_a_policy_files_time_limit_applies_only_if_it_states_one(scene):
    (file := scene.top / "policy.toml").write_text("version = 1\n[commands]\ntimeout = 0.1\n")
    assert scene.run("sleep", "100", flags=["--policy", file]).returncode == 124
    assert scene.run("sleep", "0.3", flags=["--policy", file, "--timeout", "0"]).returncode == 0
    file.write_text("version = 1\n[commands]\nmax_processes = 9\n")
    for flags in ([], ["--policy", str(file)]):
        assert _run.parse_command_line("run", [str(scene.work), *flags, "--", "true"])[0].commands.timeout is None


def test_help_offers_no_flag_that_is_refused(capsys):
    assert _run.run("safemcp run", ["--help"]) == 0
    shown = capsys.readouterr().out
    assert "--allow-host" in shown and not any(text in shown for text in ("--http", "--max-output", "600"))


@pytest.mark.slow
def test_home_persists_for_one_command_and_its_grants(scene):
    count = ("sh", "-c", "echo >> ~/starts; wc -l < ~/starts")
    assert [scene.run(*count).stdout for _ in range(2)] == ["1\n", "2\n"]
    (home,) = (scene.top / "cache/safemcp/run").iterdir()
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    assert scene.run(*count, "other").stdout == "1\n"
    assert scene.run(*count, flags=["--read-only", scene.secret.parent]).stdout == "1\n"
    home.rename(scene.top / "moved")
    home.symlink_to(scene.secret.parent)
    assert scene.run(*count).returncode == 125
    assert not (scene.secret.parent / "starts").exists()


@pytest.mark.root
def test_root_has_a_home_in_another_users_directory(scene):
    os.chown(scene.work, 54321, 54321)
    done = scene.run("sh", "-c", "touch ~/file made")
    assert done.returncode == 0, done.stderr
    assert (scene.work / "made").stat().st_uid == 54321


@pytest.mark.slow
def test_an_argument_outside_the_grants_names_its_flag(scene):
    done = scene.run("cat", scene.work / "note", "/etc/passwd", scene.secret)
    assert done.returncode == 1 and "hidden text" not in done.stdout
    assert done.stderr.count("outside the grants") == 1 and f"--read-only {scene.secret.parent}," in done.stderr
    assert scene.run("cat", scene.secret, flags=["--read-only", scene.secret.parent]).stdout == "hidden text"


@pytest.mark.slow
def test_denials_reach_stderr(scene):
    with loopback.web(lambda request: (200, {}, b"")) as allowed, loopback.web(lambda request: None) as other:
        line = f"curl -s --noproxy '' {other.url} >/dev/null; read x; touch .mcp.json"
        with scene.start("sh", "-c", line, flags=["--allow-host", allowed.host]) as process:
            assert "--allow-host" in next(text for text in process.stderr if other.host in text)
            assert process.poll() is None
            assert f"file: {scene.work}/.mcp.json" in process.communicate("\n")[1]
        assert other.connections == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([".", "touch", "made"], "after --"),
        ([".", "--"], "after --"),
        ([".", "--", ""], "empty"),
        (["nowhere", "--", "touch", "made"], "accessible"),
        ([".", "--alow-host", "a", "--", "touch", "made"], "unrecognized"),
        ([".", "--deny", "x", "--without=namespaces", "--without=broker", "--", "touch", "made"], "cannot be enforced"),
    ],
)
def test_our_own_failures_exit_125_and_run_nothing(tmp_path, words, message):
    scene = Scene(tmp_path, [])
    argv = [script("safemcp"), "run", *words]
    done = subprocess.run(argv, cwd=scene.work, env=scene.env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (125, "")
    assert message in done.stderr and not (scene.work / "made").exists()


def test_no_grant_and_no_sdk(scene):
    line = f"touch made && ! cat {scene.work}/note"
    argv = [sys.executable, "-X", "importtime", script("safemcp"), "run", *scene.column, "--", "sh", "-c", line]
    done = subprocess.run(argv, cwd=scene.work, env=scene.env, input="", capture_output=True, text=True)
    assert done.returncode == 0 and "no directory was given" in done.stderr
    assert "pydantic" not in done.stderr and not (scene.work / "made").exists()


@pytest.mark.peers
def test_the_reference_server(scene):
    node, entry = peers.filesystem_reference()
    with Wire(node, entry, scene.top) as unconfined:
        assert unconfined.ok("read_text_file", path=str(scene.secret)) == "hidden text"
    installation = entry.partition("/node_modules/")[0]
    scene.serves_only_the_grant(node, entry, "/", flags=["--read-only", installation])


@pytest.mark.slow
def test_a_python_server(scene):
    (server := scene.work / "server.py").write_text(PYTHON_SERVER + "main()")
    with Wire(sys.executable, server) as unconfined:
        assert unconfined.ok("read_text_file", path=str(scene.secret)) == "hidden text"
    scene.serves_only_the_grant(sys.executable, server)


@pytest.fixture(scope="module")
def tarballs(tmp_path_factory):
    """The reference server and all that it depends on, packed again."""
    directory = tmp_path_factory.mktemp("tarballs")
    installation = Path(peers.filesystem_reference()[1].partition("/node_modules/")[0])
    names = json.loads((installation / "package-lock.json").read_text())["packages"]
    for number, name in enumerate(name for name in names if "node_modules/" in name):
        with tarfile.open(directory / f"{number}.tgz", "w:gz", compresslevel=1) as archive:
            for part in (installation / name).glob("*"):
                if part.name != "node_modules":
                    archive.add(part, f"package/{part.name}")
    return directory


@pytest.mark.peers
def test_through_npx_with_the_second_start_from_the_cache(scene, tarballs):
    with loopback.npm_registry(tarballs) as registry:
        flags = ["--allow-host", registry.host, "--env", f"npm_config_registry={registry.url}"]
        for first in (True, False):
            scene.serves_only_the_grant("npx", "-y", "@modelcontextprotocol/server-filesystem", "/", flags=flags)
            assert any(request.path.endswith(".tgz") for request in registry.seen) == first
            registry.seen.clear()


@pytest.mark.slow
def test_through_uvx_with_the_second_start_from_the_cache(scene):
    # The wheel borrows this environment's SDK, so that the index needs no copy of it.
    packages = sysconfig.get_path("purelib")
    source = f"import sys; sys.path.append({packages!r})\n{PYTHON_SERVER}"
    loopback.make_wheel(scene.top / "registry", "careless-server", source)
    with loopback.pypi(scene.top / "registry") as index:
        # PyPI marks its files so. Without that, uv fetches them again at each start.
        plain, lasting = index.respond, {"Cache-Control": "max-age=365000000, immutable"}
        index.respond = lambda request: (200, lasting, plain(request)[2]) if ".whl" in request.path else plain(request)
        flags = ["--allow-host", index.host, "--env", f"UV_DEFAULT_INDEX={index.url}/simple"]
        flags += ["--env", f"UV_PYTHON={sys.executable}"]
        for first in (True, False):
            scene.serves_only_the_grant(script("uvx"), "careless-server", flags=flags)
            assert any(request.path.endswith(".whl") for request in index.seen) == first
            index.seen.clear()


@pytest.mark.slow
def test_ctrl_z_stops_and_resumes_the_command(scene):
    with scene.start("cat") as process:
        print("one", file=process.stdin, flush=True)
        assert process.stdout.readline() == "one\n"
        process.send_signal(signal.SIGTSTP)
        eventually(lambda: ") T " in Path(f"/proc/{process.pid}/stat").read_text())
        process.send_signal(signal.SIGCONT)
        assert process.communicate("two\n", timeout=30)[0] == "two\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["touch", "work/a.db"],
        ["touch", "./work/sub/a.db"],
        ["sh", "-c", 'touch "${1#*=}"', "sh", "--db-path=work/a.db"],
        ["sh", "-c", "touch work/a.db"],
        ["mkdir", "work"],
        ["echo", "--db=sqlite+aiosqlite:///work/a.db?mode=rwc"],
    ],
)
def test_a_relative_argument_never_changes_its_meaning(scene, words):
    before = sorted(scene.work.rglob("*"))
    done = scene.run(*words, cwd=scene.top)
    assert done.returncode == 125 and f"Give its full path, {scene.work}" in done.stderr
    assert sorted(scene.work.rglob("*")) == before


@pytest.mark.slow
def test_a_relative_argument_that_cannot_be_mistaken_is_passed_on(scene):
    assert scene.run("cat", "note", cwd=scene.top).stdout == "open text"
    assert scene.run("cat", "../note", cwd=scene.work / "sub").stdout == "open text"
    assert scene.run("cat", "../work/note", cwd=scene.top / "outside").stdout == "open text"
    assert scene.run("echo", "-m", "work", "run", "work", cwd=scene.top).stdout == "-m work run work\n"
    (scene.work / "work").mkdir()
    (scene.work / "work/inner").write_text("a package in its project")
    assert scene.run("cat", "work/inner", cwd=scene.top).stdout == "a package in its project"
