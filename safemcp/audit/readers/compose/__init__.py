"""Compose files. `_reader` asks `_project` for the merged definitions, and `_services` for their containers."""
