"""Tools whose signatures have the shapes that pydantic can describe. Each returns what it was given."""

import dataclasses
import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from safemcp import CommandLine

server = CommandLine("shapely", "").server()


class Circle(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["circle"]
    radius: Annotated[float, Field(gt=0)]


class Square(BaseModel):
    kind: Literal["square"]
    side: Annotated[int, Field(gt=0, lt=10, multiple_of=2)]


@dataclasses.dataclass
class Label:
    title: str


class Drawing(BaseModel):
    tagged: Annotated[Circle | Square, Field(discriminator="kind")] | None = None
    either: list[Circle | Square] | None = None
    labels: dict[str, Label] | None = None
    corner: tuple[int, str] | None = None
    day: datetime.date | None = None
    colour: Literal["red", "blue"] | None = None
    width: int | None = 1


class Tree(BaseModel):
    model_config = ConfigDict(extra="forbid")
    children: list["Tree"] = []


@server.tool()
def draw(drawing: Drawing) -> Drawing:
    return drawing


@server.tool()
def grow(tree: Tree) -> Tree:
    return tree


server.tool(name="draw_isolated", isolated=True)(draw)
server.run()
