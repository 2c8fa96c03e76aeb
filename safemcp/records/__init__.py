"""The audit log, and the operations that it remembers. Private."""
