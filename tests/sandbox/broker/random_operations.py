"""Make seeded random file operations below the working directory, and print how each went.

Usage: random_operations.py FIRST_SEED SEEDS STEPS LANDLOCK_ABI
"""

import ctypes
import errno
import os
import random
import stat
import sys

libc = ctypes.CDLL(None, use_errno=True)
NAMES = "abcd"
AT_SYMLINK_FOLLOW = 0x400
OPEN_FLAGS = (os.O_CREAT, os.O_CREAT, os.O_EXCL, os.O_TRUNC, os.O_APPEND, os.O_NOFOLLOW, os.O_DIRECTORY)


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")


def is_listable(path):
    """The one difference that is meant: the broker moves no directory whose names it cannot see."""
    errors = []
    list(os.walk(path, onerror=errors.append))
    return not (os.path.isdir(path) and any(error.errno == errno.EACCES for error in errors))


class Sequence:
    def __init__(self, seed, landlock_abi):
        self.landlock_abi = landlock_abi
        self.random = random.Random(seed)
        self.choice = self.random.choice
        self.kept = []

    def plain_path(self):
        path = "/".join(self.choice(NAMES) for _ in range(self.choice([1, 1, 1, 2, 2, 3])))
        return path + self.choice([""] * 12 + ["/", "/.", "//"])

    def path(self):
        """It has at most one `..`, and no link has any, so it stays in this seed's directory."""
        start = self.choice([""] * 8 + ["./", "fixed/up/", "a/../", f"{os.getcwd()}/", "/proc/self/cwd/"])
        return self.choice([start + self.plain_path()] * 60 + ["", ".", "a/..", "x" * 256])

    def mode(self):
        return self.choice([0o777, 0o755, 0o755, 0o700, 0o644, 0o500, 0o300, 0o1777, 0])

    def open(self):
        flags = self.choice([os.O_RDONLY, os.O_WRONLY, os.O_RDWR]) | os.O_NONBLOCK
        for flag in OPEN_FLAGS:
            flags |= flag if self.random.random() < (0.4 if flag == os.O_CREAT else 0.12) else 0
        if flags & os.O_ACCMODE == os.O_RDONLY and self.landlock_abi < 3:
            flags &= ~os.O_TRUNC  # refused there, as test_ordinary_work.py shows
        fd = self.call(os.open, self.path(), flags, self.mode())
        self.kept = [*self.kept, fd]
        if len(self.kept) > 3:
            os.close(self.kept.pop(0))
        if stat.S_ISREG(os.fstat(fd).st_mode):
            return os.read(fd, 99) if flags & os.O_ACCMODE == os.O_RDONLY else os.write(fd, b"%d" % flags)
        return stat.filemode(os.fstat(fd).st_mode)

    def mkdir(self):
        self.call(os.mkdir, self.path(), self.mode())

    def rmdir(self):
        self.call(os.rmdir, self.path())

    def unlink(self):
        self.call(os.unlink, self.path())

    def mkfifo(self):
        self.call(os.mkfifo, self.path(), self.mode())

    def symlink(self):
        self.call(os.symlink, self.plain_path(), self.path())

    def link(self):
        arguments = (-100, self.path().encode(), -100, self.path().encode(), self.choice([0, AT_SYMLINK_FOLLOW]))
        checked(self.call(libc.linkat, *arguments))

    def rename(self):
        old, new = self.path(), self.path()
        if is_listable(old) and is_listable(new):
            checked(self.call(libc.renameat2, -100, old.encode(), -100, new.encode(), self.choice([0, 0, 0, 1, 2])))

    def truncate(self):
        self.call(os.truncate, self.path(), self.choice([0, 2, 9]))

    def chmod(self):
        """The working directory stays open to us."""
        path, mode = self.path(), self.mode()
        self.call(
            os.chmod,
            path,
            mode | 0o700 if os.path.realpath(path) in (os.getcwd(), os.path.dirname(os.getcwd())) else mode,
        )

    def utime(self):
        path, follow = self.path(), self.choice([True, False])
        self.call(os.utime, path, (1, 2), follow_symlinks=follow)
        return os.stat(path, follow_symlinks=follow).st_mtime

    def chown(self):
        self.call(os.chown, self.path(), self.choice([-1, os.getuid()]), -1, follow_symlinks=self.choice([True, False]))

    def setxattr(self):
        path = self.path()
        self.call(os.setxattr, path, "user.key", b"value", self.choice([0, os.XATTR_CREATE, os.XATTR_REPLACE]))
        return os.listxattr(path)

    def by_descriptor(self):
        if not self.kept:
            return
        fd, name = self.choice(self.kept), self.plain_path()
        self.choice(
            [
                lambda: self.call(os.mkdir, name, dir_fd=fd),
                lambda: self.call(os.unlink, name, dir_fd=fd),
                lambda: is_listable(f"/proc/self/fd/{fd}") and self.call(os.rename, name, "d", src_dir_fd=fd),
                lambda: self.call(os.fchmod, fd, self.mode() | 0o700),
                lambda: self.call(os.utime, fd, (3, 4)),
                lambda: os.close(self.call(os.open, f"/proc/self/fd/{fd}", os.O_WRONLY | os.O_NONBLOCK)),
            ]
        )()

    def temporary(self):
        fd = self.call(os.open, self.path(), os.O_TMPFILE | os.O_WRONLY, self.mode())
        try:
            source = f"/proc/self/fd/{fd}".encode()
            checked(self.call(libc.linkat, -100, source, -100, self.path().encode(), AT_SYMLINK_FOLLOW))
        finally:
            os.close(fd)

    def umask(self):
        os.umask(self.choice([0, 0o022, 0o077]))

    def call(self, function, *arguments, **options):
        print(function.__name__, repr((arguments, options)).replace(os.getcwd(), "<cwd>"), end=" ")
        return function(*arguments, **options)

    def run(self, steps):
        often = [self.open, self.open, self.mkdir, self.rename, self.unlink, self.rmdir, self.by_descriptor]
        seldom = [self.mkfifo, self.symlink, self.link, self.truncate, self.chmod, self.utime, self.chown]
        for _ in range(steps):
            try:
                print(self.choice([*often * 3, *seldom, self.symlink, self.setxattr, self.temporary, self.umask])())
            except OSError as error:
                print(errno.errorcode[error.errno])
        for fd in self.kept:
            os.close(fd)


def main(first, seeds, steps, landlock_abi):
    # Root's commands have no capabilities, so neither may the run that they are compared with.
    libc.capset((ctypes.c_int * 2)(0x20080522, 0), (ctypes.c_int * 6)())
    top = os.getcwd()
    for seed in range(first, first + seeds):
        os.umask(0o022)
        os.makedirs(f"{top}/{seed}/here/fixed")
        os.chdir(f"{top}/{seed}/here")
        os.symlink("..", "fixed/up")
        for directory in ("a/a", "a/b", "b/a"):
            os.makedirs(directory)
        for file in ("c", "a/c", "b/c"):
            os.close(os.open(file, os.O_CREAT, 0o644))
        print("seed", seed)
        Sequence(seed, landlock_abi).run(steps)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
