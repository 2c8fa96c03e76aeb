"""Letting commands use git, while nothing that they leave makes the user's own git run a program.

layout.py says what each file of a repository is, and allowlist.py who may touch it. A few files may have only certain
content: contents.py judges that, with config.py, index.py and pointers.py, and install.py puts a copy in place that no
command holds a descriptor to. concealed.py keeps git working beside tracked files that may not be read.
"""
