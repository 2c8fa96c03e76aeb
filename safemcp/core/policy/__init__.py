"""What the operator allows, and whether that covers a resolved path or a host."""
