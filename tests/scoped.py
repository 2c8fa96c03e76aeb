"""A Root as a server gives it to one call, for tests that cancel or meddle at its checkpoints."""

from safemcp.core.fs.resolver import Resolver
from safemcp.core.fs.root import ScopedRoot
from safemcp.core.scope import Scope


def scoped(root, checkpoint=lambda: None, *, rules=lambda rules: rules):
    resolver = root._resolver  # noqa: SLF001 - it must share this Root's descriptors and its choice of resolver
    scope = Scope(rules(resolver.rules), resolver.scope.reach, None, checkpoint)
    return ScopedRoot(Resolver(resolver.anchors, scope))
