"""What the kernel under the tests allows, found without the product's help."""

from pathlib import Path


def user_namespaces_are_allowed():
    return int(Path("/proc/sys/user/max_user_namespaces").read_text()) > 0
