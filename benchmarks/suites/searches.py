"""`search_content`, against ripgrep."""

import os
import shutil
import subprocess
import sysconfig

import peers
from suites.rows import Row
from wire import Wire, script


def versus(work, target, tree, pattern):
    ripgrep = [peers.debian("ripgrep", "rg"), "--no-config", "--hidden", "--line-number", "--no-heading", pattern, tree]
    with Wire(script("safemcp-filesystem"), tree) as ours:
        yield Row(
            work,
            "ripgrep",
            target,
            20,
            lambda: ours.ok("search_content", path=str(tree), pattern=pattern),
            lambda: subprocess.run(ripgrep, capture_output=True, text=True, check=True).stdout,
            answer=lambda text: sorted(text.splitlines()),
        )


def content(scratch, tree, count):
    yield from versus(f"search_content, {count:,} files", 3.0, tree, r"needle_\d+")


def standard_library(scratch, tree, count):
    copies = count // 2000
    installed = shutil.ignore_patterns("site-packages", "__pycache__", "test", "config-*")
    for number in range(copies):
        shutil.copytree(sysconfig.get_path("stdlib"), scratch / f"copy{number}", symlinks=True, ignore=installed)
    os.sync()
    work = f"search_content, {copies} standard libraries"
    yield from versus(f"{work}, a literal", 1.8, scratch, "def urlunsplit")
    yield from versus(f"{work}, a regular expression", None, scratch, r"def url\w+split\(")
    yield from versus(f"{work}, one with no literal", None, scratch, r"[0-9a-f]{40}")
