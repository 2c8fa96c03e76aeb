"""Answering the system calls that seccomp hands from a command to its supervisor."""
