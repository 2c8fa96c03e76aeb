"""A plain SDK server that runs any SQL, and reaches no file but its database. Run it as: python sqlite_server.py FILE

SQL can name files, with ATTACH and VACUUM INTO. Nothing here reads the SQL: the process cannot open them.
"""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from safemcp import Policy, harden

MAX_ROWS = 1000

database = Path(sys.argv[1]).resolve()
if not database.exists():
    database.touch()  # a grant must exist, and an empty file is a database
harden(Policy(write=[database]))

server = MCPServer("sqlite")


def run(sql: str, mode: str) -> str:
    try:
        with closing(sqlite3.connect(f"{database.as_uri()}?mode={mode}", uri=True)) as connection, connection:
            rows = connection.execute(sql).fetchmany(MAX_ROWS + 1)
    except sqlite3.Error as error:
        raise ToolError(str(error)) from None
    lines = [repr(row) for row in rows[:MAX_ROWS]]
    if len(rows) > MAX_ROWS:
        lines.append(f"Only the first {MAX_ROWS} rows are shown.")
    return "\n".join(lines) or "No rows."


@server.tool()
def query(sql: str) -> str:
    """Run one SQL statement that changes nothing, and give its rows."""
    return run(sql, "ro")


@server.tool()
def execute(sql: str) -> str:
    """Run one SQL statement that may change the database."""
    return run(sql, "rw")


server.run()
