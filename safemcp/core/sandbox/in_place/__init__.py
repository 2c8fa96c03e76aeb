"""The broker and the proxy for a process that is running already, in place of a command that the sandbox starts."""
