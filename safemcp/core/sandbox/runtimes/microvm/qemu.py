"""qemu's `microvm` machine, with one virtio-serial port for each stream and no other device but the console."""

import os
import re
from pathlib import Path

from safemcp.core.sandbox.runtimes.microvm.monitor import Machine, Monitor

PROGRAM = "qemu-system-x86_64"

_MAX_CPUS = 8
_SANDBOX = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
# The oldest that runs x86-64-v2 programs. Newer ones have AVX, which libc would use, and which is slow to emulate.
_EMULATED_CPU = "Nehalem-v1,+rdrand"
# no_timer_check: on a busy host the kernel otherwise panics. norandmaps: translated code can then be used again.
_EMULATED_ARGUMENTS = "no_timer_check norandmaps mitigations=off"


class Qemu(Monitor):
    modules = ("virtio_mmio", "virtio_console")

    def __init__(self, program: str, *, accelerated: bool) -> None:
        self.program = program
        self.accelerated = accelerated

    def argv(self, machine: Machine) -> list[str]:
        arguments = f"console=ttyS0 reboot=t {machine.arguments}"
        if self.accelerated:
            processor = ["-accel", "kvm", "-cpu", "host", "-smp", str(min(len(os.sched_getaffinity(0)), _MAX_CPUS))]
        else:
            processor = ["-accel", "tcg,tb-size=256", "-cpu", _EMULATED_CPU]
            arguments += f" {_EMULATED_ARGUMENTS} tsc=reliable tsc_early_khz={_tsc_khz()}"
        argv = [self.program, "-machine", "microvm,rtc=on", *processor, "-m", f"{machine.memory >> 20}M"]
        argv += ["-sandbox", _SANDBOX, "-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"]
        argv += ["-kernel", machine.kernel, "-initrd", machine.initramfs, "-append", arguments]
        argv += ["-serial", "stdio", "-device", f"virtio-serial-device,max_ports={len(machine.streams) + 1}"]
        for number, fd in enumerate(machine.streams, 1):
            argv += ["-chardev", f"socket,id=stream{number},fd={fd}"]
            argv += ["-device", f"virtserialport,chardev=stream{number},nr={number}"]
        return argv

    def device(self, stream: int) -> str:
        return f"/dev/vport*p{stream + 1}"


def _tsc_khz() -> int:
    """An emulated guest reads the host's cycle counter, and on a busy host it hangs trying to measure the rate."""
    bogomips = re.findall(r"bogomips\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text())[0]  # twice the rate in MHz
    return round(float(bogomips) * 500)
