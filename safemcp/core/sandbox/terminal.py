"""A terminal of a command's own. Its supervisor copies between that and the command's stdio."""

import os
import termios
import threading
from contextlib import suppress

from safemcp.core.linux.files import closing
from safemcp.core.process.encoding import Descriptor
from safemcp.core.process.messages import Stdio

ROWS, COLUMNS = 50, 160

_CHUNK = 1 << 16
_END_OF_INPUT = b"\x04"
_REPEAT_SECONDS = 0.25
_DRAIN_SECONDS = 2


class Terminal:
    def __init__(self) -> None:
        self._master, self.device = os.openpty()
        termios.tcsetwinsize(self.device, (ROWS, COLUMNS))
        self._ended = threading.Event()
        self._output: threading.Thread | None = None

    def connect(self, stdio: Stdio) -> Stdio:
        """Start copying, and give what the command is to have in place of `stdio`."""
        stdin, stdout = os.dup(stdio[0].fd), os.dup(stdio[1].fd)
        threading.Thread(target=self._type, args=[stdin], daemon=True).start()
        self._output = threading.Thread(target=_copy, args=[self._master, stdout], daemon=True)
        self._output.start()
        device = Descriptor(self.device)
        return device, device, device

    def _type(self, stdin: int) -> None:
        with closing(stdin):
            _copy(stdin, self._master)
        # Unlike a pipe's, a terminal's end of input lasts for one read, and is lost when a program changes the mode.
        with suppress(OSError):
            while not self._ended.wait(_REPEAT_SECONDS):
                os.write(self._master, _END_OF_INPUT)

    def drain(self) -> None:
        """Once nothing of the command is left."""
        self._ended.set()
        os.close(self.device)
        if self._output:
            self._output.join(_DRAIN_SECONDS)


def _copy(source: int, sink: int) -> None:
    with suppress(OSError):  # a terminal that nobody has open gives EIO
        while data := os.read(source, _CHUNK):
            while data:
                data = data[os.write(sink, data) :]
