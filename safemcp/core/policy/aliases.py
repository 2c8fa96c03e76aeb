"""The other names that a path has through links. No I/O happens here.

If `.bashrc` is a link to `dotfiles/bashrc`, writing the second name changes what the shell runs. So the name rules are
asked about `.bashrc` too. Whoever searches for such links hands them to `replace`.
"""

from collections.abc import Iterable, Iterator

from safemcp.core.policy.names import fold
from safemcp.core.policy.paths import within


class Aliases:
    """`conceal` says whether any of the links has, or leads to, a name that may not be read.

    `version` moves on when the links change.
    """

    def __init__(self) -> None:
        self.conceal = False
        self.version = 0
        self._links: dict[str, list[str]] = {}  # by folded target
        self._depths: list[int] = []

    def __bool__(self) -> bool:
        return bool(self._links)

    def replace(self, links: Iterable[tuple[str, str]], *, conceal: bool) -> None:
        """Each pair is a link and its target."""
        by_target: dict[str, list[str]] = {}
        for link, target in links:
            by_target.setdefault(fold(target), []).append(link)
        self.version += by_target != self._links
        # Other threads are deciding meanwhile, so nothing is ever narrower than both the old links and the new.
        self.conceal |= conceal
        self._depths = sorted({*self._depths, *(target.count("/") for target in by_target)})
        self._links = by_target
        self.conceal = conceal

    def of(self, path: str) -> Iterator[str]:
        names, folded = path.split("/"), fold(path).split("/")
        for depth in self._depths:
            if depth >= len(names):
                return
            for link in self._links.get("/".join(folded[: depth + 1]), ()):
                yield "/".join([link, *names[depth + 1 :]])

    def pass_through(self, path: str) -> bool:
        """Whether some link's target lies at or below this path."""
        folded = fold(path)
        return any(within(target, folded) for target in self._links)

    def lie_below(self, directory: str) -> bool:
        """Whether one of the links itself does."""
        return any(within(link, directory) for links in self._links.values() for link in links)
