"""Reading, editing and searching text. Nothing here opens a file or knows of paths."""
