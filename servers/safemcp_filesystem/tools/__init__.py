"""Every tool of the server. Each is a plain function: its signature is its schema, its docstring its description."""

import functools
import inspect
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from mcp_types import ToolAnnotations

from safemcp import SafeServer
from safemcp_filesystem._gitignore import Gitignore
from safemcp_filesystem._results import TEXT_SCHEMA, as_reference
from safemcp_filesystem.tools.edit import edit_file
from safemcp_filesystem.tools.file_info import get_file_info
from safemcp_filesystem.tools.listing import list_allowed_directories, list_directory, list_directory_with_sizes
from safemcp_filesystem.tools.organize import copy_file, create_directory, delete_path, move_file
from safemcp_filesystem.tools.read_media import MEDIA_SCHEMA, read_media_file
from safemcp_filesystem.tools.read_text import read_multiple_files, read_text_file
from safemcp_filesystem.tools.search_content import search_content
from safemcp_filesystem.tools.search_names import search_files
from safemcp_filesystem.tools.tree import directory_tree
from safemcp_filesystem.tools.write import write_file

# A tool's `call.files` allows only the effects that it declares.
_READ = ("read",)
_WRITE = ("read", "write")
_DELETE = ("read", "write", "delete")

_DEPRECATED = "Deprecated: the old name of read_text_file, with the same arguments. Use that instead."


@dataclass(frozen=True)
class _Tool:
    function: Callable[..., Any]
    title: str
    effects: tuple[str, ...]
    idempotent: bool | None = None
    destructive: bool | None = None
    syscall: str = "open"  # the one that the reference names in this tool's errors
    name: str | None = None
    description: str | None = None
    output_schema: dict[str, Any] | None = None


_TOOLS = (
    _Tool(read_text_file, "Read File (Deprecated)", _READ, name="read_file", description=_DEPRECATED),
    _Tool(read_text_file, "Read Text File", _READ),
    _Tool(read_media_file, "Read Media File", _READ, output_schema=MEDIA_SCHEMA),
    _Tool(read_multiple_files, "Read Multiple Files", _READ),
    _Tool(write_file, "Write File", _WRITE, idempotent=True, destructive=True),
    _Tool(edit_file, "Edit File", _WRITE, idempotent=False, destructive=True),
    _Tool(create_directory, "Create Directory", _WRITE, idempotent=True, destructive=False, syscall="mkdir"),
    _Tool(move_file, "Move File", _DELETE, idempotent=False, destructive=True, syscall="rename"),
    _Tool(copy_file, "Copy File", _WRITE, idempotent=False, destructive=False, syscall="copyfile"),
    _Tool(delete_path, "Delete Path", _DELETE, idempotent=True, destructive=True, syscall="unlink"),
    _Tool(list_directory, "List Directory", _READ, syscall="scandir"),
    _Tool(list_directory_with_sizes, "List Directory with Sizes", _READ, syscall="scandir"),
    _Tool(directory_tree, "Directory Tree", _READ, syscall="scandir"),
    _Tool(get_file_info, "Get File Info", _READ, syscall="stat"),
    _Tool(list_allowed_directories, "List Allowed Directories", _READ),
    _Tool(search_files, "Search Files", _READ, syscall="scandir"),
    _Tool(search_content, "Search Content", _READ),
)


def register(server: SafeServer, *, only: Container[str] | None = None, skip_ignored: bool = False) -> None:
    """With `skip_ignored`, every search leaves out by default what git ignores, by .git/info/exclude too."""
    Gitignore.with_local_excludes = skip_ignored  # a process runs one server
    for tool in _TOOLS:
        if only is not None and (tool.name or tool.function.__name__) not in only:
            continue
        writes = "write" in tool.effects
        annotations = ToolAnnotations(
            read_only_hint=not writes,
            idempotent_hint=tool.idempotent,
            destructive_hint=tool.destructive,
            open_world_hint=False,
        )
        add = server.tool(
            effects=list(tool.effects),
            operation=writes,
            name=tool.name,
            title=tool.title,
            description=tool.description,
            annotations=annotations,
            output_schema=tool.output_schema or TEXT_SCHEMA,
        )
        function = as_reference(tool.function, tool.syscall)
        if skip_ignored and tool.function is search_files:
            # The server takes a tool's defaults from its signature.
            function.__dict__["__signature__"] = inspect.signature(functools.partial(search_files, gitignore=True))
        add(function)
