"""The proxy that holds the host allowlist, and is a confined process's only way out."""
