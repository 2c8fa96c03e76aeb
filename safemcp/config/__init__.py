"""The policy file, its schema, and the flags that the servers share. Private."""
