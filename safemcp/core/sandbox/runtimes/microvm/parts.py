"""Finding the packaged parts of a guest on this host: the monitor, a kernel with its modules, and busybox."""

import glob
import os
import re
import shutil
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from safemcp.core.errors import ConfinementError
from safemcp.core.sandbox.runtimes.microvm import qemu
from safemcp.core.sandbox.runtimes.microvm.monitor import Monitor

KVM = "/dev/kvm"

_MODULES = ("9p", "9pnet_fd", "tcp_diag")
_SYSTEM_PATH = "/usr/bin:/bin"
# The x86 boot protocol's header: its magic, and where the version is, counted from `_VERSION_BASE`.
_BOOT_HEADER = struct.Struct("<514x4s8xH")
_VERSION_BASE = 0x200
_ELF_TABLE = struct.Struct("<32xQ14xHH")  # where the program headers are, the size of one, and how many
_PT_INTERP = b"\3\0\0\0"


class Parts(NamedTuple):
    """Real paths. `modules` are in the order in which to load them."""

    monitor: Monitor
    kernel: str
    release: str
    modules: tuple[str, ...]
    busybox: str
    python: str

    @property
    def files(self) -> list[str]:
        return [self.monitor.program, self.kernel, *self.modules, self.busybox, self.python]


def find(kernel: str | None, *, emulate: bool = False) -> Parts:
    """Raises ConfinementError, naming every package that is missing."""
    if (machine := os.uname().machine) != "x86_64":
        raise _unusable(f"--runtime microvm needs x86_64, and this is {machine}.", "Use --runtime gvisor.")
    program, busybox, kernel = shutil.which(qemu.PROGRAM), _static_busybox(), kernel or _newest_kernel()
    if not (program and busybox and kernel):
        found = {"qemu-system-x86": program, "busybox-static": busybox, "linux-image-amd64": kernel}
        missing = " ".join(package for package, path in found.items() if not path)
        reason = f"--runtime microvm needs packages that are missing: {missing}."
        raise _unusable(reason, f"On Debian: apt install {missing}. For a kernel outside /boot, give --kernel PATH.")
    monitor = qemu.Qemu(os.path.realpath(program), accelerated=not (emulate or why_no_kvm()))
    kernel = os.path.realpath(kernel)
    release = _release_of(kernel)
    modules = _modules(kernel, release, [*monitor.modules, *_MODULES])
    return Parts(monitor, kernel, release, modules, busybox, os.path.realpath(sys.executable))


def _unusable(reason: str, remedy: str) -> ConfinementError:
    return ConfinementError("no-microvm", reason, remedy)


def why_no_kvm() -> str:
    """Empty if KVM can be used."""
    try:
        os.close(os.open(KVM, os.O_RDWR))
    except OSError as error:
        return f"{KVM} cannot be opened ({error.strerror})"
    # Some cloud hosts have a KVM made of software, on which a distribution's kernel is slower than when emulated.
    if not re.search(r"^flags\b.* (vmx|svm)\b", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
        return "the processor offers no virtualisation (vmx or svm)"
    return ""


def _static_busybox() -> str | None:
    """The package `busybox` has one too, which needs libraries that the guest lacks at first."""
    for path in filter(None, (shutil.which("busybox"), shutil.which("busybox", path=_SYSTEM_PATH))):
        with suppress(OSError, struct.error):
            data = Path(path).read_bytes()
            start, size, count = _ELF_TABLE.unpack_from(data)
            has_loader = any(data.startswith(_PT_INTERP, start + n * size) for n in range(count))
            if data.startswith(b"\x7fELF") and not has_loader:
                return os.path.realpath(path)
    return None


def _newest_kernel() -> str | None:
    """Debian's cloud kernels lack 9P, so any other comes first."""

    def rank(path: str) -> tuple[bool, list[int]]:
        return "cloud" not in path, [int(number) for number in re.findall(r"\d+", path)]

    return max(glob.glob("/boot/vmlinuz-*"), key=rank, default=None)


def _release_of(kernel: str) -> str:
    try:
        with open(kernel, "rb") as file:
            header = file.read(1 << 16).ljust(_BOOT_HEADER.size)
    except OSError as error:
        remedy = "Give --kernel the path of a vmlinuz file that this user can read."
        raise _unusable(f"Cannot read the guest's kernel {kernel}: {error.strerror}.", remedy) from None
    magic, offset = _BOOT_HEADER.unpack_from(header)
    release = re.match(rb"[\w.+~-]+", header[_VERSION_BASE + offset :])
    if magic != b"HdrS" or not release:
        raise _unusable(f"{kernel} is not a Linux kernel for x86.", "Give --kernel a distribution's vmlinuz file.")
    return release[0].decode()


def _modules(kernel: str, release: str, names: Iterable[str]) -> tuple[str, ...]:
    """They lie where the package puts them: below the directory that holds `boot`, or else below the root."""
    tops = dict.fromkeys((Path(kernel).parent.parent, Path("/")))
    places = [top / lib / "modules" / release for top in tops for lib in ("lib", "usr/lib")]
    directory = next((place for place in places if (place / "modules.dep").is_file()), None)
    if directory is None:
        reason = f"The kernel {kernel} has no modules.dep in {places[0]}."
        raise _unusable(reason, "Install its package whole. If you only unpacked it, run depmod -b on the result.")
    needs = {}
    for line in (directory / "modules.dep").read_text().splitlines():
        file, _, others = line.partition(":")
        needs[_name_of(file)] = [*reversed(others.split()), file]
    built_in = set(map(_name_of, (directory / "modules.builtin").read_text().split()))
    if missing := [name for name in names if name not in needs and name not in built_in]:
        reason = f"The kernel {release} lacks the modules {', '.join(missing)}."
        raise _unusable(reason, "Install linux-image-amd64, or give --kernel one of 5.17 or later that has them.")
    files = dict.fromkeys(file for name in names for file in needs.get(name, ()))
    if not all(file.endswith((".ko", ".ko.xz")) for file in files):
        reason = f"The modules of the kernel {release} are compressed with something other than xz."
        raise _unusable(reason, "Unpack Debian's linux-image package, and give --kernel its vmlinuz.")
    return tuple(os.path.realpath(directory / file) for file in files)


def _name_of(file: str) -> str:
    return os.path.basename(file).partition(".")[0].replace("-", "_")
