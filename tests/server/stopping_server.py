"""Tools that are caught in the middle of something when the server is told to stop."""

import os
import shutil
import time

from safemcp import Call, CommandLine

server = CommandLine("stopping", "", client_roots=True).server()


def stage(call: Call, directory: str) -> None:
    """Like a long copy: it makes a tree, works until it is cancelled, and needs a while to remove the tree."""
    os.mkdir(staging := os.path.join(directory, "staging"))
    try:
        for _ in range(12_000):
            call.checkpoint()
            time.sleep(0.005)
    finally:
        time.sleep(0.3)
        shutil.rmtree(staging)


async def block(directory: str) -> None:
    """Holds the event loop, and reaches no checkpoint."""
    with open(os.path.join(directory, "pid.new"), "w") as file:
        file.write(str(os.getpid()))
    os.rename(file.name, os.path.join(directory, "pid"))
    time.sleep(600)


for function in (stage, block):
    server.tool(effects=["write"])(function)
    server.tool(effects=["write"], name=f"{function.__name__}_isolated", isolated=True)(function)
server.run()
