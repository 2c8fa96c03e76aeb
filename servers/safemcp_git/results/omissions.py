"""Owning up to what the user's own git would have done, and this one does not: hooks and signatures."""

from safemcp import ToolError
from safemcp_git.boundary.configuration import is_true
from safemcp_git.boundary.repo import Repo
from safemcp_git.text.spelling import shown


async def skipped_hooks(repo: Repo, *events: str) -> str:
    """A line to append, with its leading newline, if any of these events has a hook that is not run."""
    found = await repo.hooks(*events)
    remedy = "The operator can run them in a sandbox with --allow-hooks."
    if repo.options.allow_hooks:
        found = [hook for hook in found if hook.outside]
        remedy = "They are outside the repository."
    return f"\nHooks skipped: {', '.join(shown(hook.label) for hook in found)}. {remedy}" if found else ""


async def signing(repo: Repo, kind: str = "commit") -> str:
    """Refuse a "commit", "tag" or "push" that must be signed. With --allow-unsigned, give a line to append."""
    config = await repo.config()
    keys = [f"{kind}.gpgsign", f"{kind}.forcesignannotated"]
    key = next((key for key in keys if is_true(config.get(key))), None)
    if not key:
        return ""
    if repo.options.allow_unsigned:
        return f"\nThe {kind} is not signed, although {key} is set (--allow-unsigned)."
    raise ToolError(
        f"{key} asks for a signed {kind}, and this server has no access to keys. "
        "Use git yourself for this, or the operator can start the server with --allow-unsigned."
    )
