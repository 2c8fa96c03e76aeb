"""Binding a process with Landlock, capabilities and seccomp."""
