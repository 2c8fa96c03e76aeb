"""Gathering a running git's output, within bounds."""

import asyncio
import dataclasses

import anyio

from safemcp import CommandResult, Job

MAX_COMPLAINT = 1 << 16


async def collect(job: Job, limit: int, *, max_line: int | None, stop_early: bool, grace: float) -> CommandResult:
    """The first `limit` bytes of stdout, with at most `max_line` of each line, and the end of stderr."""
    out = bytearray()
    err = bytearray()
    gap = False
    try:
        while True:
            await job.await_end(0.02)  # it returns as soon as git ends; the limit is for watching the output
            result = job.read()
            if max_line is None:
                out += result.stdout[: limit + 1 - len(out)]
            elif not gap and len(out) <= limit:
                # Where the sandbox had to cut, only the head is whole.
                gap = result.truncated
                _add_lines(out, result.stdout[:limit] if gap else result.stdout, max_line)
            err += result.stderr
            del err[:-MAX_COMPLAINT]
            truncated = gap or len(out) > limit
            if result.exit_code is not None:
                return dataclasses.replace(result, stdout=bytes(out[:limit]), stderr=bytes(err), truncated=truncated)
            if truncated and stop_early:
                job.stop()
    except asyncio.CancelledError:
        # Git removes its own locks on SIGTERM. The next writer must not start before it has.
        with anyio.CancelScope(shield=True):
            await job.await_end(grace)
            job.stop()
            await job.await_end(5)
        raise


def _add_lines(out: bytearray, data: bytes, max_line: int) -> None:
    start = out.rfind(b"\n") + 1  # of the line that the last read left unfinished
    out[start:] = b"\n".join(line[:max_line] for line in (bytes(out[start:]) + data).split(b"\n"))
