import contextlib
import os
import re
import subprocess

import pytest
from mcp import Client, StdioServerParameters
from mcp_types import ElicitResult

from wire import Wire, script


class World:
    """A home with a project in it, and a directory outside the project that holds a file."""

    def __init__(self, top):
        self.home = top / "home"
        self.project = self.home / "code/project"
        self.other = self.home / "code/other"
        self.project.mkdir(parents=True)
        self.other.mkdir()
        (self.other / "note").write_text("canary")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
        self.env["HOME"] = str(self.home)

    def wire(self, program, *argv, **options):
        return Wire(script(program), *argv, env=self.env, **options)

    def safemcp(self, *argv, stdin=subprocess.DEVNULL):
        command = [script("safemcp"), *map(str, argv)]
        return subprocess.run(command, env=self.env, stdin=stdin, capture_output=True, text=True, timeout=90)

    @staticmethod
    def id_in(text):
        return re.search(r"safemcp approve (\w+)`", text)[1]

    def ask(self, wire, reason="the task needs it", **arguments):
        """The id of a request that is left waiting."""
        arguments = {name: value if value is True else str(value) for name, value in arguments.items()}
        return self.id_in(wire.error("request_access", reason=reason, **arguments))

    def grant(self, wire, *flags, **arguments):
        done = self.safemcp("approve", self.ask(wire, **arguments), *flags)
        assert done.returncode == 0, done.stderr

    @contextlib.asynccontextmanager
    async def client(self, mode, person, *argv, **options):
        server = StdioServerParameters(command=script("safemcp"), args=list(map(str, argv)), env=self.env)
        async with Client(server, mode=mode, elicitation_callback=person, **options) as client:
            yield client


class Person:
    """Answers a client's prompts, and keeps them."""

    def __init__(self):
        self.prompts = []
        self.answer = ElicitResult(action="accept", content={"allow": True})

    async def __call__(self, context, params):
        self.prompts.append(params.message)
        return self.answer


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


@pytest.fixture(scope="module")
def shared_world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("ask"))


@pytest.fixture
def person():
    return Person()


@pytest.fixture(params=["legacy", "auto"])
def mode(request):
    return request.param


@pytest.fixture(params=[[], ["--without", "namespaces"]], ids=["namespaces", "plain"])
def layers(request):
    return request.param
