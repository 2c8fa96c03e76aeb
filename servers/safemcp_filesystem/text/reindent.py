"""Translate a replacement from the caller's indentation to the file's, when an edit matched only after trimming."""


def common_ends(old: list[str], new: list[str]) -> tuple[int, int]:
    """How many lines two lists share at the start, and then how many more at the end."""
    most = min(len(old), len(new))
    start = next((i for i in range(most) if old[i] != new[i]), most)
    end = next((i for i in range(most - start) if old[-1 - i] != new[-1 - i]), most - start)
    return start, end


def reindent(found: list[str], old: list[str], new: list[str]) -> list[str]:
    """`new` as the file would indent it, given that the caller wrote the file's lines `found` as `old`."""
    pairs = [(_indent(theirs), _indent(ours)) for theirs, ours in zip(old, found, strict=True) if ours.strip()]
    first_is_bare = len(pairs) > 1 and not pairs[0][0]
    if first_is_bare and all(ours and theirs == ours for theirs, ours in pairs[1:]):
        del pairs[0]  # the caller merely started copying at the first word
    levels = dict(reversed(pairs))  # the caller's indent to the file's; where lines disagree, the first decides
    step = _step(levels, new)
    start, end = common_ends(old, new)
    result = found[:start]
    for index in range(start, len(new) - end):
        line, indent = new[index], _indent(new[index])
        twin = min(index, len(old) - 1)
        if line == old[twin]:
            result.append(found[twin])
        elif not line.strip():
            result.append("")
        elif indent == _indent(old[twin]) and old[twin].strip():
            result.append(_indent(found[twin]) + line[len(indent) :])
        else:
            result.append(_translate(indent, levels, step) + line[len(indent) :])
    return result + found[len(found) - end :]


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def _step(levels: dict[str, str], new: list[str]) -> tuple[str, str]:
    """One level of indentation as the caller writes it and as the file does."""
    known = sorted(levels, key=len)
    outer, inner = known[max(len(known) - 2, 0)], known[-1]
    if len(levels[inner]) > len(levels[outer]):
        theirs, ours = inner[len(outer) :], levels[inner][len(levels[outer]) :]
        while theirs and len(theirs) % 2 == 0 and len(ours) % 2 == 0:  # the two may lie several levels apart
            theirs, ours = theirs[::2], ours[::2]
        return theirs, ours
    # The matched lines show no step, so go by the replacement.
    widths = {abs(len(_indent(line)) - len(inner)) for line in new if line.strip()} - {0}
    if "\t" in levels[inner] and "\t" not in inner and widths:
        return " " * min(widths), "\t"
    return ("\t", "    ") if levels[inner].startswith(" ") else ("\t", "\t")


def _translate(indent: str, levels: dict[str, str], step: tuple[str, str]) -> str:
    if indent in levels:
        return levels[indent]
    outer = max((level for level in levels if indent.startswith(level)), key=len, default=None)
    if outer is not None:
        return levels[outer] + indent[len(outer) :].replace(*step)
    shallowest = min(levels, key=len)
    if not shallowest.startswith(indent):
        return indent
    ours = levels[shallowest]
    removed = shallowest[len(indent) :].replace(*step)
    return ours[: max(0, len(ours) - len(removed))]
