"""A command's sockets. calls.py has the handlers, and the safety argument."""
