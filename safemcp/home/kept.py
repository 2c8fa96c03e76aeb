"""Where a HOME is kept.

Commands change their HOME unjudged. So it must hold nothing of the user's, and no command may choose where it is.
"""

import hashlib
import os
import pwd
import re
import stat
from contextlib import suppress
from typing import NoReturn

from safemcp.config.state import state_directory
from safemcp.core.errors import PolicyError
from safemcp.core.policy.grants import own_code
from safemcp.core.policy.names import HIDDEN, PROTECTED, built_in, fold
from safemcp.core.policy.paths import within, within_any
from safemcp.core.policy.policy import Policy
from safemcp.core.policy.principals import directory_name
from safemcp.core.sandbox.toolchains import links_on
from safemcp.core.text import printable
from safemcp.home.install import RECORD
from safemcp.home.table import SOURCES

_SYSTEM = ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64", "/dev", "/proc", "/sys", "/boot", "/nix")
_SHARED = ("/tmp", "/var/tmp", "/run", "/opt", "/home")


def kept_home(project: str, principal: str) -> str:
    """Make the HOME of one principal in the project at a real path. Raises OSError."""
    path = state_directory("homes")
    if path is None:
        raise FileNotFoundError("this user has no home directory")
    name = re.sub(r"\W", "_", os.path.basename(project), flags=re.ASCII)[:32]
    digest = hashlib.sha256(os.fsencode(project)).hexdigest()[:32]
    # Root's commands may run as the project's owner, who must be able to pass through.
    on_the_way = 0o711 if os.geteuid() == 0 else 0o700
    os.makedirs(path, on_the_way, exist_ok=True)
    for part, mode in ((directory_name(principal), on_the_way), (f"{name}-{digest}", 0o700)):
        path = os.path.join(path, part)
        with suppress(FileExistsError):
            os.mkdir(path, mode)
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            raise PolicyError("bad-home", f"{printable(path)} is not a plain directory.", "Remove it.")
    return path


def _users_homes() -> set[str]:
    homes = {os.path.expanduser("~")}
    with suppress(KeyError):
        homes.add(pwd.getpwuid(os.getuid()).pw_dir)
    return set(map(os.path.realpath, homes))


def chosen_home(spelling: str, policy: Policy) -> str:
    """Check and make the directory that --home names. Returns its real path."""
    path = os.path.realpath(spelling)

    def refuse(why: str, remedy: str = "Name a new or empty directory outside the grants.") -> NoReturn:
        raise PolicyError("bad-home", printable(f"Cannot keep the commands' HOME in {spelling}: {why}."), remedy)

    grants = [os.path.realpath(grant) for grant in (*policy.write, *policy.read)]
    if any(within(home, path) for home in _users_homes()):
        refuse("they would get your own home directory")
    if os.path.islink(spelling) or any(within_any(link, grants) for link, _ in links_on(spelling)):
        refuse("it leads through a link that a command may have made", "Give the directory's real path.")
    if within_any(path, _SYSTEM) or any(within(shared, path) for shared in _SHARED):
        refuse("it belongs to the system")
    for grant in grants:
        if within(grant, path) or within(path, grant):
            refuse(f"it overlaps the grant {grant}, whose rules do not hold in HOME")
    if name := built_in(fold(path), HIDDEN) or built_in(fold(path), PROTECTED):
        refuse(f"{name} is protected")
    names = [*HIDDEN, *PROTECTED, *(source.target for source in SOURCES)]
    precious = [f"{home}/{name}" for home in _users_homes() for name in names]
    for other in (*precious, *policy.sealed, *own_code(), *filter(None, [state_directory("")])):
        if within(os.path.realpath(other), path):
            refuse(f"they would get {other}")
    if not os.path.lexists(f"{path}/{RECORD}"):  # in a HOME of ours, such names are the commands' own
        for name in HIDDEN:
            if os.path.lexists(f"{path}/{name}"):
                refuse(f"it has {name}, which holds credentials")
    try:
        os.makedirs(path, 0o700, exist_ok=True)
    except OSError as error:
        refuse(str(error.strerror))
    return path
