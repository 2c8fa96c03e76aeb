"""Resources, prompts, a lifespan, `Context` and every kind of result."""

import contextlib
import dataclasses
import os
import sqlite3
import tempfile

from mcp.server.mcpserver import AssistantMessage, Context, Image
from pydantic import BaseModel

from safemcp import CommandLine, Root

server = CommandLine("full", "").server()


@contextlib.asynccontextmanager
async def lifespan(server):
    directory = server.policy.write[0]
    with open(f"{directory}/lifespan", "a") as file:
        file.write("started\n")
    yield {"calls": 0}
    with open(f"{directory}/lifespan", "a") as file:
        file.write("ended\n")


server.lifespan = lifespan


class Name(BaseModel):
    name: str


@dataclasses.dataclass
class Point:
    x: int
    y: int


@server.resource("notes://{+path}", effects=["read"], mime_type="text/markdown")
def note(files: Root, path: str) -> str:
    """One note."""
    return files.read_text(path)


@server.resource("notes://index", effects=["read"], isolated=True)
def index(files: Root) -> dict:
    return {"first": files.read_text("a.md")}


@server.resource("bytes://{count}")
def zeros(count: int) -> bytes:
    return bytes(count)


@server.prompt(effects=["read"])
def review(files: Root, path: str, tone: str = "kind") -> list:
    """Review a note."""
    return [f"Be {tone}: {files.read_text(path)}", AssistantMessage("Gladly"), {"role": "user", "content": "Go on"}]


@server.tool(structured_output=True)
def count(context: Context) -> int:
    state = context.request_context.lifespan_context
    state["calls"] += 1
    return state["calls"]


@server.tool(structured_output=True)
def points() -> list[Point]:
    return [Point(1, 2)]


@server.tool(structured_output=True)
def point() -> Point:
    return Point(1, 2)


@server.tool(effects=["read"])
def picture(path: str):
    return ["Here", Image(path), Image(data=b"jpeg", format="jpeg")]


async def interview(context: Context, files: Root, log: str) -> str:
    files.write_text(log, (files.read_text(log) if files.exists(log) else "") + "ran ")
    await context.debug("fine print")
    await context.warning("asking")
    await context.report_progress(1, 1, "ready")
    answers = [await context.elicit(question, Name) for question in ("First?", "Second?")]
    return " ".join(answer.data.name if answer.action == "accept" else answer.action for answer in answers)


def sort() -> str:
    """More rows than SQLite's cache holds. Gives the temporary directory."""
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        rows = "with recursive n(i) as (select 1 union all select i + 1 from n limit 8000) select i from n"
        assert len(database.execute(f"{rows} order by randomblob(1000)").fetchall()) == 8000
    with open(os.path.join(tempfile.gettempdir(), "left behind"), "w"):
        return os.environ["TMPDIR"]


server.tool(effects=["read", "write"])(interview)
server.tool(name="interview_isolated", effects=["read", "write"], isolated=True)(interview)
server.tool(temporary=True)(sort)
server.tool(name="sort_isolated", temporary=True, isolated=True)(sort)
server.tool(name="sort_undeclared", isolated=True)(sort)
server.run()
