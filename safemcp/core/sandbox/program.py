"""Finding and executing a command's program, and saying why if that fails, as a shell would."""

import errno
import os
from typing import NoReturn

from safemcp.core.process.messages import Order
from safemcp.core.text import printable

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127


def find_program(order: Order) -> str:
    """As a shell would. `execvp` reports an unsearchable PATH entry in place of what really went wrong."""
    name = order.argv[0]
    if "/" in name:
        return name
    for directory in order.env.get("PATH", os.defpath).split(os.pathsep):
        path = os.path.join(directory, name)
        # Only a directory has a `.`. A `stat` may be trapped, and nobody answers those until the command runs.
        if os.access(path, os.X_OK) and not os.access(f"{path}/.", os.F_OK):
            return path
    raise FileNotFoundError(errno.ENOENT, "not on PATH")


def complain(order: Order, error: OSError, stderr: int) -> int:
    """Say why the program did not run, as a shell would, and give the exit code."""
    missing = error.errno == errno.ENOENT
    os.write(stderr, f"{printable(order.argv[0])}: {'command not found' if missing else error.strerror}\n".encode())
    return _NOT_FOUND if missing else _NOT_EXECUTABLE


def execute(order: Order) -> NoReturn:
    try:
        os.execve(find_program(order), order.argv, order.env)
    except OSError as error:
        os._exit(complain(order, error, 2))
    finally:
        os._exit(_NOT_EXECUTABLE)
