"""`Root`: file access that no race can lead out of the grants."""
