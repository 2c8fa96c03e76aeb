"""What the writing tools share: where a repository stands, and work that takes several git commands."""
