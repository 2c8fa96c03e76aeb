"""Other people's servers: the MCP relay, pins and client configurations."""
