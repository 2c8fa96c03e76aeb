"""The flags that every server shares, and the policy that they describe."""

import argparse
import dataclasses
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

from safemcp.config.policy import Policy
from safemcp.config.sockets import is_socket
from safemcp.core.errors import PolicyError
from safemcp.core.policy.paths import within_any
from safemcp.core.policy.policy import LAYERS, RUNTIMES, Commands, parse_amount
from safemcp.core.text import printable

_LIMITS = {
    "timeout": ("SECONDS", "the longest that a command may take", "600"),
    "max_memory": ("BYTES", "a command's memory", "8G"),
    "max_processes": ("N", "a command's processes and threads", "2048"),
    "max_file_size": ("BYTES", "the largest file that a command may write", "16G"),
}


def add_standard_flags(parser: argparse.ArgumentParser, *, max_output: int) -> None:
    for flag, metavar, text in (
        ("--read-only", "DIR", "a directory to read, or a unix socket that commands may connect to"),
        ("--write", "DIR", "a directory to read and write"),
        ("--deny", "GLOB", "a name, at any depth, to neither read nor write, such as '.env*'"),
        ("--unprotect", "GLOB", "lift a built-in protection, such as '.vscode/**'"),
        ("--without", "LAYER", f"run without one of {', '.join(LAYERS)}"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{text}; repeatable")
    output = "the text of one result (default: %(default)s)"
    parser.add_argument("--max-output", type=int, default=max_output, metavar="BYTES", help=output)
    for flag, metavar, text in (
        ("--policy", "FILE", "a TOML policy; the other flags add to it"),
        ("--principal", "NAME", "who the client on stdio is"),
        ("--audit-log", "FILE", "record each decision and outcome there, as JSON Lines"),
        ("--http", "[HOST:]PORT", "serve Streamable HTTP at /mcp, on loopback by default, never without a token"),
    ):
        parser.add_argument(flag, metavar=metavar, help=text)
    undo = "record what each call changes, so that it can be taken back"
    parser.add_argument("--undo", dest="record_undo", action=argparse.BooleanOptionalAction, help=undo)
    ask = "let the model ask you for one more host or path, with the tool request_access"
    parser.add_argument("--ask", dest="ask_for_access", action="store_true", help=ask)


def add_host_flags(parser: argparse.ArgumentParser) -> None:
    text = "a host that may be reached, such as example.org, '*.example.com' or 127.0.0.1:8080; repeatable"
    parser.add_argument("--allow-host", action="append", default=[], metavar="HOST[:PORT]", help=text)
    # The names in `dest` leave the obvious ones to an author who has flags like these already.
    text = "allow every public address, on any port, and still no private one"
    parser.add_argument("--allow-public-hosts", dest="any_public_host", action="store_true", help=text)
    text = "an HTTP proxy to connect through, or none (default: $https_proxy, $http_proxy and $no_proxy)"
    parser.add_argument("--upstream-proxy", dest="upstream_proxy_setting", metavar="URL", help=text)
    text = "give commands a stand-in for the variable NAME, which works only there; it allows the host; repeatable"
    place = "NAME=HOST[:PORT][/PATH]"
    parser.add_argument("--secret", dest="secrets_to_lend", action="append", default=[], metavar=place, help=text)
    text = "read that secret from a file, in place of the variable; repeatable"
    parser.add_argument("--secret-file", dest="files_of_secrets", action="append", metavar="NAME=FILE", help=text)


def add_command_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("commands").add_argument
    add("--env", action="append", default=[], metavar="NAME[=VALUE]", help="pass on or set a variable; repeatable")
    add(
        "--runtime",
        choices=RUNTIMES,
        help="gvisor (with runsc) and microvm (with qemu) keep commands off the host's kernel",
    )
    add("--kernel", dest="guest_kernel", metavar="PATH", help="the microVM's vmlinuz (default: the newest in /boot)")
    add("--guest-memory", type=_amount, metavar="SIZE", help="the microVM's memory, for all its commands (default: 2G)")
    add("--emulate", dest="emulate_guest", action="store_true", help="run the microVM without KVM, which is slow")
    git = "let commands commit, fetch and so on; hooks and settings that name a program stay read-only"
    add("--allow-git-write", action="store_true", help=git)
    publish = "let this machine reach that port of the sandbox at 127.0.0.1:PORT; repeatable"
    add("--publish", dest="ports_to_publish", action="append", type=_port, default=[], metavar="PORT", help=publish)
    add("--home", dest="commands_home", metavar="DIR", help="keep the commands' HOME here, from one start to the next")
    for name, (metavar, text, default) in _LIMITS.items():
        text = f"{text} (default: {default}; 0 for no limit)"
        add(f"--{name.replace('_', '-')}", type=_amount, default=argparse.SUPPRESS, metavar=metavar, help=text)


def _amount(text: str) -> float:
    try:
        return parse_amount(text)
    except PolicyError as error:
        raise argparse.ArgumentTypeError(f"{error.reason} {error.remedy}") from None


def _port(text: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) < 65536):
        remedy = "Give one number from 1 to 65535: the port is the same inside and outside, and only on 127.0.0.1."
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a port. {remedy}")
    return int(text)


def _listed(args: argparse.Namespace, name: str) -> list[Any]:
    return getattr(args, name, None) or []  # a server may have redefined the flag, with another dest


def with_flags(file: Policy, first: Policy, args: argparse.Namespace, parser: argparse.ArgumentParser) -> Policy:
    """The file's policy, with the grants of `first` and of the flags before its own. `parser` says what is wrong."""
    sockets = [text for text in _listed(args, "read_only") + _listed(args, "write") if is_socket(_absolute(text))]
    to_write = _listed(args, "directories") + [text for text in _listed(args, "write") if text not in sockets]
    to_read = [text for text in _listed(args, "read_only") if text not in sockets]
    files = getattr(args, "grants_files", False)
    write = [path for text in to_write if (path := _usable(text, files))]
    # A flag binds every principal, so what any of them may write counts.
    everyones = [path for principal in file.principals for path in principal.write or ()]
    writable = _real([*first.write, *write, *file.write, *everyones])
    read = [path for text in to_read if (path := _restriction(text, writable) or _usable(text, files))]
    if (to_write or to_read) and not write and not read:
        parser.exit(1, "Error: None of the specified directories are accessible\n")
    for path in (_real(read) & writable) | (_real(file.read) & _real(write)):
        parser.error(f"{printable(path)} is given both as read-only and as writable; keep one")
    undo = getattr(args, "record_undo", None)
    upstream = getattr(args, "upstream_proxy_setting", None)
    policy = dataclasses.replace(
        file,
        undo=file.undo if undo is None else undo,
        ask=getattr(args, "ask_for_access", False) or file.ask,
        read=(*first.read, *read, *file.read, *map(_absolute, sockets)),
        write=(*first.write, *write, *file.write),
        deny=(*_listed(args, "deny"), *file.deny),
        unprotect=(*_listed(args, "unprotect"), *file.unprotect),
        without=(*_listed(args, "without"), *file.without),
        hosts=(*_listed(args, "allow_host"), *file.hosts),
        public_hosts=getattr(args, "any_public_host", False) or file.public_hosts,
        upstream_proxy=upstream or file.upstream_proxy,
        secrets=(*_listed(args, "secrets_to_lend"), *file.secrets),
        secret_files=(*file.secret_files, *map(_name_and_file, _listed(args, "files_of_secrets"))),
    )
    for name in dict(policy.secret_files).keys() - policy.secret_names:
        raise PolicyError("bad-secret", f"The secret {name} has a file and no host.", f"Add --secret {name}=HOST.")
    return policy


def _name_and_file(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not path:
        raise PolicyError("bad-secret", "--secret-file needs a name and a file.", "Write it like TOKEN=~/.token.")
    return name, path


def with_command_flags(file: Commands, args: argparse.Namespace) -> Commands:
    limits: dict[str, Any] = {name: getattr(args, name) or None for name in _LIMITS if name in args}
    home, guest_memory = getattr(args, "commands_home", None), getattr(args, "guest_memory", None)
    return dataclasses.replace(
        file,
        env=(*file.env, *_listed(args, "env")),
        runtime=args.runtime or file.runtime,
        kernel=getattr(args, "guest_kernel", None) or file.kernel,
        guest_memory=file.guest_memory if guest_memory is None else guest_memory,
        emulate=getattr(args, "emulate_guest", False) or file.emulate,
        git_write=args.allow_git_write or file.git_write,
        publish=(*file.publish, *_listed(args, "ports_to_publish")),
        home=file.home if home is None else home,
        **limits,
    )


def _real(paths: Iterable[str]) -> set[str]:
    return set(map(os.path.realpath, paths))


def _absolute(text: str) -> str:
    # An unset variable in a configuration gives "", which must not stand for the working directory.
    return os.path.abspath(os.path.expanduser(text)) if text else ""


def _usable(text: str, files: bool) -> str | None:
    """The directory to grant. Leaving one out takes nothing away from the policy, so a bad one is only skipped."""
    path = _absolute(text)
    if (os.path.isdir(path) and os.access(path, os.X_OK)) or (files and os.path.isfile(path)):
        return path
    if os.path.exists(path) and not os.path.isdir(path):
        print(f"Warning: {printable(path)} is not a directory, skipping", file=sys.stderr)
    else:
        print(f"Warning: Cannot access directory {printable(path) or repr(text)}, skipping", file=sys.stderr)
    return None


def _restriction(text: str, writable: Iterable[str]) -> str | None:
    """The path of a --read-only inside a writable directory. Skipping that would leave it writable."""
    path = _absolute(text)
    if not path or not within_any(os.path.realpath(path), writable):
        return None
    if not os.path.exists(path):
        reason = f"Cannot keep {path} read-only: it does not exist, and could be created."
        raise PolicyError("missing-grant", reason, "Create it, correct the path, or use --deny.")
    return path
