"""What Python must still be able to read once confined: it imports, and loads libraries, long after it starts."""

import contextlib
import itertools
import mimetypes
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import ModuleType

from safemcp.core.policy.paths import within

_SYSTEM = (
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/local/lib64", "/etc/ld.so.cache"),
    *("/usr/share/zoneinfo", "/etc/localtime", "/dev/null", "/dev/urandom"),
)


def runtime_paths() -> tuple[str, ...]:
    """Resolved paths that exist, none inside another."""
    installed = [sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), *site.getsitepackages()]
    installed.append(os.path.join(sys.base_prefix, "lib"))  # conda and standalone builds keep libssl here
    # The mimetypes module raises on a table that it can see and cannot read.
    fixed = _resolved([*_SYSTEM, *mimetypes.knownfiles, *installed])
    chosen = (_resolved(sys.path) - _resolved(_incidental())) | _resolved(_package_directories())
    homes = _resolved(_homes()) | {"/"}
    paths = fixed | {path for path in chosen if not any(within(home, path) for home in homes)}
    return tuple(sorted(path for path in paths if not any(within(path, other) for other in paths - {path})))


def _resolved(paths: Iterable[object]) -> set[str]:
    found = set()
    for path in paths:
        if isinstance(path, str):
            with contextlib.suppress(OSError, ValueError):
                found.add(os.path.realpath(path, strict=True))
    return found


def _incidental() -> Iterator[str]:
    """What Python puts on sys.path unasked. These directories hold whatever the user keeps there."""
    yield "."
    main = sys.modules.get("__main__")
    yield from map(os.path.dirname, _resolved([getattr(main, "__file__", None)]))
    if getattr(main, "__spec__", None) and not sys.flags.safe_path:
        # `python -m` adds the directory it started in, which we may have left, just ahead of PYTHONPATH and the stdlib.
        asked = {os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path}
        stdlib_zip = "python{}{}".format(*sys.version_info)
        ahead = itertools.takewhile(lambda path: not os.path.basename(path).startswith(stdlib_zip), sys.path)
        yield from [path for path in ahead if path not in asked][-1:]


def _package_directories() -> Iterator[object]:
    for name, module in list(sys.modules.items()):
        if "." not in name and isinstance(module, ModuleType):
            yield from vars(module).get("__path__") or ()  # not getattr, which would wake lazy modules


def _homes() -> Iterator[str]:
    import pwd  # Windows lacks it, and importing must work there.

    yield os.path.expanduser("~")
    with contextlib.suppress(KeyError):
        yield pwd.getpwuid(os.geteuid()).pw_dir
