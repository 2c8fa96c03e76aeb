"""The one door to the kernel: the only code that uses ctypes, or holds a syscall, ioctl or prctl number."""
