"""The two files that a guest boots from, which are made from the host's packages at first use and then kept.

They are kept in the user's state directory, whose name is hidden from every tool and command. Each is named after all
that went into it, so a file is never changed, and an upgrade makes a new one.
"""

import hashlib
import importlib.util
import lzma
import marshal
import os
import shlex
import stat
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import platformdirs

from safemcp.core.errors import ConfinementError
from safemcp.core.policy.rules import Rules
from safemcp.core.sandbox.runtimes.microvm import ninep
from safemcp.core.sandbox.runtimes.microvm.parts import Parts

_CORE = Path(__file__).parents[3]
# All that the agent imports. The guest cannot read it from the host, where it may lie in a grant.
_SOURCES = (
    *("errors.py", "text.py", "linux/*.py", "process/*.py", "confine/restriction.py"),
    *("sandbox/program.py", "sandbox/terminal.py", "sandbox/runtimes/microvm/guest/*.py"),
    *("sandbox/runtimes/microvm/link.py", "sandbox/runtimes/microvm/protocol.py"),
)
# The x86 boot protocol's header: the sectors before the kernel proper, and where in that its compressed form is.
_PAYLOAD = struct.Struct("<497xB86xII")
_SECTOR = 512
_XZ = b"\xfd7zXZ\0"
_PYC_HEADER = importlib.util.MAGIC_NUMBER + bytes(12)

# The kernel's 9P cannot read a virtio port itself, so pipes stand between. A read ends while the host is not connected.
_INIT = """#!/busybox sh
set -e
/busybox mount -t devtmpfs dev /dev
for module in /modules/*; do /busybox insmod $module; done
until [ -e {system} ] && [ -e {link} ]; do /busybox usleep 2000; done
system=$(echo {system}) link=$(echo {link})
exec 3<>$system
/busybox mkfifo /requests /replies
exec 4<>/requests 5<>/replies
/busybox dd bs=128k status=none </requests >&3 &
while :; do /busybox dd bs=128k status=none <&3 >/replies; done &
/busybox mount -t 9p -o ro,trans=fd,rfdno=5,wfdno=4,version=9p2000.L,access=any,cache=loose,msize={size} system /root
exec 3>&- 4>&- 5>&- 3<>$link
/busybox mount -t tmpfs agent /root/proc
/busybox cp -r /agent /root/proc
exec /busybox chroot /root {python} -I -S -X utf8 -c '
import sys
sys.path.append("/proc/agent")
from safemcp.core.sandbox.runtimes.microvm.guest.agent import main
main(3)'
"""


class Image(NamedTuple):
    kernel: str
    initramfs: str


def provide(parts: Parts, rules: Rules) -> Image:
    try:
        directory = (platformdirs.user_state_path("safemcp") / "microvm").resolve()
        if rules.refusal(str(directory / "kernel"), "write") is None:
            reason = f"The guest's image is kept in {directory}, where this policy would let a command change it."
            raise ConfinementError("unenforceable-rule", reason, "Set XDG_STATE_HOME to a place outside the grants.")
        directory.mkdir(0o700, parents=True, exist_ok=True)
        sources = sorted(path for pattern in _SOURCES for path in _CORE.glob(pattern))
        inputs = [*map(_identity, parts.files), _init(parts), *(path.read_bytes() for path in sources)]
        return Image(
            _kept(directory, f"kernel-{parts.release}", _identity(parts.kernel), lambda: _unpacked(parts.kernel)),
            _kept(directory, f"initramfs-{parts.release}", inputs, lambda: _archive(_contents(parts, sources))),
        )
    except (OSError, RuntimeError, lzma.LZMAError) as error:
        if isinstance(error, ConfinementError):
            raise
        remedy = "Set XDG_STATE_HOME to a writable directory with 100 MB free, or install the kernel again."
        raise ConfinementError("sandbox-failed", f"Cannot make the guest's image: {error}.", remedy) from None


def _identity(path: str) -> object:
    status = os.stat(path)
    return path, status.st_size, status.st_mtime_ns


def _kept(directory: Path, name: str, inputs: object, make: Callable[[], bytes]) -> str:
    path = directory / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"
    if not path.exists():
        print(f"safemcp: making the microVM's {name} in {directory}, once", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory(dir=directory) as scratch, open(f"{scratch}/new", "wb") as file:
            file.write(make())
            file.flush()
            os.fsync(file.fileno())
            os.rename(file.name, path)
    return str(path)


def _unpacked(kernel: str) -> bytes:
    """Left to unpack itself, it would spend longer on that, at each boot, than on the rest."""
    data = Path(kernel).read_bytes()
    sectors, offset, length = _PAYLOAD.unpack_from(data)
    payload = data[(sectors + 1) * _SECTOR + offset :][:length]
    return lzma.LZMADecompressor().decompress(payload) if payload.startswith(_XZ) else data


def _init(parts: Parts) -> str:
    devices = {"system": parts.monitor.device(0), "link": parts.monitor.device(1)}
    return _INIT.format(**devices, size=ninep.MAX_MESSAGE, python=shlex.quote(parts.python))


def _contents(parts: Parts, sources: list[Path]) -> Iterator[tuple[str, bytes]]:
    yield "init", _init(parts).encode()
    yield "busybox", Path(parts.busybox).read_bytes()
    for position, module in enumerate(parts.modules):
        data = Path(module).read_bytes()
        yield f"modules/{position:02}.ko", lzma.decompress(data) if module.endswith(".xz") else data
    for source in sources:
        name = f"safemcp/core/{source.relative_to(_CORE)}"
        yield f"agent/{name}c", _PYC_HEADER + marshal.dumps(compile(source.read_bytes(), name, "exec"))


def _archive(files: Iterator[tuple[str, bytes]]) -> bytes:
    """In cpio's "newc" format, for which Python has no module. The kernel supplies /dev and /root."""
    entries: dict[str, tuple[int, bytes]] = {}
    for name, data in files:
        for parent in reversed(Path(name).parents[:-1]):
            entries[str(parent)] = stat.S_IFDIR | 0o755, b""
        entries[name] = stat.S_IFREG | 0o755, data
    entries["TRAILER!!!"] = 0, b""
    archive = bytearray()
    for inode, (name, (mode, data)) in enumerate(entries.items(), 1):
        fields = (inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        for part in (b"070701" + b"".join(b"%08x" % field for field in fields) + name.encode() + b"\0", data):
            archive += part
            archive += bytes(-len(archive) % 4)
    return bytes(archive)
