"""The ways to run a command, one file each, behind the interface in interface.py."""
