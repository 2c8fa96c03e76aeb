"""Names, patches and content as text. Nothing here runs git or opens a file."""
