"""What a suite yields, and the tree that most of them work in."""

import random
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Row:
    work: str
    against: str
    target: float | None  # the most that our median may be, as a multiple of theirs
    turns: int
    ours: Callable[[], object]
    theirs: Callable[[], object]
    # Turns what either side returned into something to compare. It runs off the clock, so it may also clean up.
    answer: Callable[[object], object] = lambda result: result


@dataclass
class Memory:
    """The proportional set sizes of these processes and their descendants, added up."""

    work: str
    against: str
    target: float | None
    ours: list[int]
    theirs: list[int]


def make_tree(top, count):
    """Source-like files of 0.2 to 8 KiB, 20 to a directory. A quarter are Python; one in 200 holds the needle."""
    choose = random.Random(0)
    words = ["value", "return", "self", "index", "result", "import", "if", "for", "name", "=", "(x)", "data", "None"]
    lines = ["    " + " ".join(choose.choices(words, k=7)) + "\n" for _ in range(1000)]
    for number in range(count):
        directory = top / f"package{number // 2000}" / f"module{number // 200 % 10}" / f"part{number // 20 % 10}"
        directory.mkdir(parents=True, exist_ok=True)
        body = choose.choices(lines, k=choose.randint(5, 200))
        if number % 200 == 0:
            body.insert(len(body) // 2, f"    needle_{number} = 1\n")
        (directory / f"file{number}.{('py', 'ts', 'md', 'json')[number % 4]}").write_text("".join(body))
