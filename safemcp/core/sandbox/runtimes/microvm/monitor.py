"""What a virtual machine monitor must provide: a kernel that boots, and byte streams to it.

Nothing else is asked for: no shared file system, no network device and no control socket.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple


class Machine(NamedTuple):
    """
    Attributes:
        kernel: A path. It is an ELF file, unless the distribution compresses its kernel in a way that Python lacks.
        initramfs: A path.
        arguments: For the kernel.
        memory: Bytes.
        streams: Connected unix sockets, which the monitor inherits.
    """

    kernel: str
    initramfs: str
    arguments: str
    memory: int
    streams: Sequence[int]


class Monitor(ABC):
    """It is started confined, with the guest's console as its stdout, and is ended by being killed.

    Attributes:
        program: The real path of what is executed.
        accelerated: Whether it uses KVM, and so needs /dev/kvm.
        modules: The kernel modules that the guest needs for the streams.
    """

    program: str
    accelerated: bool
    modules: Sequence[str]

    @abstractmethod
    def argv(self, machine: Machine) -> list[str]:
        """It must exit when the guest reboots or powers off."""

    @abstractmethod
    def device(self, stream: int) -> str:
        """A shell pattern for the file that the guest opens to reach the stream at this position."""
