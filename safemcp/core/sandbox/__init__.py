"""Running commands under a policy."""
