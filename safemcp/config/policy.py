"""The public `Policy`: the core's, and a way to read one from a file, which the core has no need to know."""

import os

from safemcp.core.policy import policy as core
from safemcp.core.policy.paths import StrPath


class Policy(core.Policy):
    __doc__ = core.Policy.__doc__

    @staticmethod
    def load(path: StrPath) -> "Policy":
        """Read a TOML policy file. The file itself is sealed."""
        from safemcp.config.policy_file import load  # pydantic is slow to import, and most policies are not files

        return load(os.fspath(path), Policy)
