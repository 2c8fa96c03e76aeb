"""A day's work in four languages, through `safemcp serve` alone and the SDK's own client. It needs no registry."""

import shutil
import socket
import urllib.request
from typing import NamedTuple

import anyio
import pytest
from mcp import Client, StdioServerParameters

from made_user import User
from wire import script

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


class Project(NamedTuple):
    """The first of `files` has a bug: `a - b`. `session` is what to type to the debugger, and what it then shows."""

    files: dict[str, str]
    install: str
    test: str
    debugger: str
    session: list[tuple[str, str]]
    server: str | None = None


JAVA = """class App {
    static int add(int a, int b) {
        return a - b;
    }
    public static void main(String[] words) { System.exit(add(2, 3) == 5 ? 0 : 1); }
}
"""
NODE_SERVER = """require("http").createServer((_, reply) => reply.end("Sum: " + require("adder")(2, 3)))
    .listen(process.argv[2], () => console.log("Serving"));
"""
PROJECTS = {
    "python": Project(
        {"app.py": "def add(a, b):\n    return a - b\nassert add(2, 3) == 5\n", "index.html": "Sum: 5"},
        install="python3 -m venv --without-pip build",
        test="build/bin/python app.py",
        debugger="build/bin/python -m pdb app.py",
        session=[("", "(Pdb)"), ("break 2\ncontinue\n", "-> return"), ("p a * 111\n", "222")],
        server="build/bin/python -u -m http.server --bind 127.0.0.1",
    ),
    "node": Project(
        {
            "adder/index.js": "module.exports = (a, b) => {\n  debugger;\n  return a - b;\n};\n",
            "adder/package.json": '{"name": "adder", "version": "1.0.0"}',
            "package.json": "{}",
            "test.js": 'require("assert").equal(require("adder")(2, 3), 5);\n',
            "server.js": NODE_SERVER,
        },
        install="npm install --offline --no-audit ./adder",
        test="node test.js",
        debugger="node inspect test.js",
        session=[("", "Break on start"), ("cont\n", "break in"), ("exec a * 111\n", "222")],
        server="node server.js",
    ),
    "c": Project(
        {
            "app.c": "int add(int a, int b) { return a - b; }\nint main(void) { return add(2, 3) != 5; }\n",
            "Makefile": "test:\n\tcc -g -o build/app app.c && build/app\n",
        },
        install="mkdir build",
        test="make",
        debugger="gdb -q build/app",
        session=[("", "(gdb)"), ("break add\nrun\n", "a=2"), ("print a * 111\n", "222")],
    ),
    "java": Project(
        {"App.java": JAVA},
        install="mkdir build",
        test="javac -g -d build App.java && java -cp build App",
        debugger="jdb -classpath build App",
        session=[("", ">"), ("stop in App.add\nrun\n", "main[1]"), ("print a * 111\n", "222")],
    ),
}


class Agent:
    def __init__(self, client, user, port, namespaces):
        self.client, self.user, self.port, self.namespaces = client, user, port, namespaces

    async def call(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content
        return result.structured_content

    async def run(self, command, cwd="."):
        result = await self.call("run_command", command=command, cwd=cwd, timeout=60)
        assert result["exit_code"] == 0, result
        return result["stdout"]

    async def fail(self, command, cwd="."):
        """What the sandbox says of the failure."""
        result = await self.call("run_command", command=command, cwd=cwd, timeout=60)
        assert result["exit_code"] and not result["timed_out"], result
        return " ".join(denial["message"] for denial in result["denials"])

    async def start(self, command, cwd=".", **options):
        return (await self.call("start_command", command=command, cwd=cwd, **options))["handle"]

    async def read_until(self, handle, wanted):
        text = ""
        with anyio.move_on_after(60):
            while wanted not in text:
                result = await self.call("read_output", handle=handle, wait=60, until="output")
                text += result["stdout"]
                assert wanted in text or result["exit_code"] is None, (text, result)
        assert wanted in text
        return text


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module", params=[[], ["--without", "namespaces"]], ids=["namespaces", "without"])
async def agent(request, tmp_path_factory):
    user = User(tmp_path_factory.mktemp("day"))
    user.write(".gitconfig", "[user]\nname = Tester\nemail = tester@example.org\n")
    user.write("code/app/.gitignore", "build\nnode_modules\n__pycache__\n")
    user.outside("git init -q && git add . && git commit -qm First")
    user.write("code/app/.git/hooks/pre-commit", "#!/bin/sh\n! git grep --cached 'a - b'\n", 0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = ["serve", str(user.project), "--publish", str(port), *request.param]
    async with Client(StdioServerParameters(command=script("safemcp"), args=words, env=user.env)) as client:
        yield Agent(client, user, port, namespaces=not request.param)


@pytest.mark.parametrize("name", PROJECTS)
async def test_a_task_from_install_to_undo(agent, name):
    project = PROJECTS[name]
    for program in {"node": ["npm"], "c": ["gdb"], "java": ["jdb"]}.get(name, []):
        if not shutil.which(program, path=agent.user.env["PATH"]):
            pytest.skip(f"needs the system's {program}")
    for file, content in project.files.items():
        await agent.call("create_directory", path=f"{name}/{file}".rpartition("/")[0])
        await agent.call("write_file", path=f"{name}/{file}", content=content)
    await agent.run(project.install, name)
    assert await agent.fail(project.test, name) == ""
    await agent.fail("git add . && git commit -m Bug", name)

    debugger = await agent.start(project.debugger, name, tty=True)
    for typed, shown in project.session:
        await agent.call("send_input", handle=debugger, text=typed)
        assert "\x1b" not in await agent.read_until(debugger, shown)
    await agent.call("stop_command", handle=debugger)

    source = f"{name}/{next(iter(project.files))}"
    await agent.call("edit_file", path=source, edits=[{"oldText": "a - b", "newText": "a + b"}])
    await agent.run(project.test, name)

    if project.server:
        server = await agent.start(f"{project.server} {agent.port}", name)
        await agent.read_until(server, "Serving")
        assert await agent.run(f"curl -sS localhost:{agent.port}") == "Sum: 5"
        with urllib.request.urlopen(f"http://127.0.0.1:{agent.port}", timeout=30) as page:
            assert page.read() == b"Sum: 5"
        await agent.call("stop_command", handle=server)

    await agent.run(f"git add . && git commit -m {name}", name)
    assert agent.user.outside("git log -1 --format='%an %s'") == f"Tester {name}"
    await agent.run(f"rm -r {name}")
    await agent.call("undo_change")
    assert agent.user.outside("git status --short") == ""


async def test_a_global_install_is_sent_elsewhere(agent):
    if not shutil.which("npm", path=agent.user.env["PATH"]):
        pytest.skip("needs the system's npm")
    await agent.run("""mkdir ~/tool && echo '{"name": "day-tool", "version": "1.0.0"}' > ~/tool/package.json""")
    install = "npm install --global --offline --no-audit ~/tool"
    assert "--prefix ~/.local" in await agent.fail(install)
    await agent.run(f"{install} --prefix ~/.local")


async def test_git_does_not_wait_for_an_editor(agent):
    await agent.fail("git commit --allow-empty")
    await agent.run("git commit --allow-empty -m Kept && git commit --allow-empty --amend")
    assert agent.user.outside("git log -1 --format=%s") == "Kept"


async def test_what_fails_names_its_remedy(agent):
    result = await agent.client.call_tool("write_file", {"path": "absent/file", "content": ""})
    assert result.is_error and "create_directory" in result.content[0].text
    assert "start_command" in await agent.fail(f"curl -sS localhost:{agent.port}")

    job = await agent.start("sh -c 'echo $$; exec sleep 100'; true")
    pid = int(await agent.read_until(job, "\n"))
    assert "stop_command" in await agent.fail(f"kill {pid}")
    assert "under its debugger" in await agent.fail(f"exec strace -p {pid}")
    assert (await agent.call("stop_command", handle=job))["exit_code"] == 143


async def test_what_needs_namespaces_says_so(agent):
    source = '#include <stdio.h>\nint main(void) { if (tmpfile()) return 0; perror("tmpfile"); return 1; }'
    scratch = f"echo '{source}' | cc -x c -o ~/scratch - && ~/scratch"
    for command, remedy in ((scratch, "$TMPDIR"), ("ps aux", "read_output")):
        if agent.namespaces:
            await agent.run(command)
        else:
            assert remedy in await agent.fail(command)
