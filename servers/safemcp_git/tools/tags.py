"""git_tag."""

from typing import Annotated, Literal

from pydantic import Field

from safemcp import ToolError
from safemcp_git.boundary import queries
from safemcp_git.boundary.access import INDEX
from safemcp_git.boundary.arguments import not_option, require_valid_name
from safemcp_git.boundary.repo import Repo
from safemcp_git.results.omissions import signing
from safemcp_git.steps import state


async def git_tag(
    repo: Repo,
    tag_name: str,
    action: Literal["create", "delete"] = "create",
    revision: Annotated[str | None, Field(description="The commit to tag. Default: HEAD.")] = None,
    message: Annotated[str | None, Field(description="Makes an annotated tag.")] = None,
) -> str:
    """Create or delete a local tag. An existing tag is never moved."""
    not_option(tag_name, "tag name")
    if revision is not None:
        not_option(revision, "revision")
    existing = await queries.exact_ref(repo, f"refs/tags/{tag_name}")
    if action == "delete":
        if revision is not None or message is not None:
            raise ToolError("`revision` and `message` are for create. Leave them out to delete a tag.")
        if not existing:
            raise ToolError(f"There is no tag '{tag_name}'.")
        await repo.git.run(["tag", "--delete", "--", tag_name], access=INDEX)
        return f"Deleted tag '{tag_name}' (was {existing})"
    await require_valid_name(repo, tag_name, "tag name")
    if existing:
        raise ToolError(f"Cannot create tag '{tag_name}': it already exists. Delete it first, or pick another name.")
    if message is not None and not message.strip():
        raise ToolError("The tag message is empty. Write one, or leave it out for a lightweight tag.")
    commit = await state.commit_of(repo, revision or "HEAD", "revision")
    unsigned = await signing(repo, "tag")
    args = ["--annotate", "--file=-", "--cleanup=whitespace"] if message else []
    await repo.git.run(["tag", *args, "--", tag_name, commit], access=INDEX, stdin=(message or "").encode())
    return state.lines(f"Created tag '{tag_name}' at {commit}", unsigned)
