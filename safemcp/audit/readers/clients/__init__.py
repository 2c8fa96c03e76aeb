"""MCP clients' configurations. `_layouts` finds the entries, `_reader` judges them and `_replacement` mends them."""
