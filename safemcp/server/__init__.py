"""SafeServer on the MCP SDK. Private: import the public names from `safemcp`."""
