import os
import stat


def snapshot(top):
    """Each path below `top`, with its kind, mode, number of links and content."""
    found = {}
    for directory, directories, files in os.walk(top):
        for name in directories + files if os.access(directory, os.X_OK) else ():
            path = os.path.join(directory, name)
            status = os.lstat(path)
            content = None
            if stat.S_ISLNK(status.st_mode):
                content = os.readlink(path)
            elif stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK):
                with open(path, "rb") as file:
                    content = file.read()
            links = None if stat.S_ISDIR(status.st_mode) else status.st_nlink
            found[os.path.relpath(path, top)] = (stat.filemode(status.st_mode), links, content)
    return found
