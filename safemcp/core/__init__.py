"""All that enforces. Private: import the public names from `safemcp`. README.md here says where to start."""
