"""Globs, translated for RE2 so that no pattern can take more than linear time.

Glob libraries for Python compile to the backtracking `re` module, where `*a*a*a*a*a*b` stalls a server.
"""

import re
from collections.abc import Callable, Iterable

import bracex
import re2

MAX_LENGTH = 4096
_MAX_ALTERNATIVES = 1024
_MAX_NESTING = 16
_MAX_TRANSLATED = 20_000
_REPEAT = {"@": "", "?": "?", "*": "*", "+": "+"}
_CLASS = re.compile(r"\[([!^]?+)((?:\[:[a-z]+:\]|\\.|.)(?>(?:\[:[a-z]+:\]|\\.|[^\]])*))\]", re.DOTALL)
_CLASS_ITEM = re.compile(r"(\[:[a-z]+:\])|\\?(.)(?:-\\?(.))?", re.DOTALL)
_LITERAL_END = re.compile(r"[^*?\[\]{}()\\/]*")


def literal(text: str) -> str:
    return "".join(char if char.isalnum() or char == "/" else f"\\x{{{ord(char):x}}}" for char in text)


def escape(name: str) -> str:
    """The glob that matches only this text."""
    return re.sub(r"([*?\[\]{}()\\])", r"\\\1", name)


def unescape(glob: str) -> str:
    return re.sub(r"\\(.)", r"\1", glob)


def compile_any(expressions: Iterable[str]) -> Callable[[str], bool]:
    """A test of whether a whole text matches one of these RE2 expressions."""
    source = "|".join(expressions)
    if not source:
        return lambda text: False
    options = re2.Options()
    options.dot_nl = options.never_capture = True
    options.log_errors = False
    try:
        fullmatch = re2.compile(source.encode(), options).fullmatch
    except re2.error:
        raise ValueError("The glob is too complex, or has an unknown [:class:]. Simplify it.") from None
    # An undecodable byte of a name is a lone surrogate here, which RE2 takes for one character.
    return lambda text: fullmatch(text.encode("utf-8", "surrogatepass")) is not None


def _character_class(negated: str, body: str) -> str:
    items = ""
    for named, low, high in _CLASS_ITEM.findall(body):
        high = high or low
        if named:
            items += named
        elif low <= high:
            # A class never matches the separator.
            spans = [(low, "."), ("0", high)] if low <= "/" <= high else [(low, high)]
            items += "".join(f"{literal(a)}-{literal(b)}" for a, b in spans if a <= b)
    if negated:
        return f"[^/{items}]"
    return f"[{items}]" if items else r"[^\x00-\x{10ffff}]"


def _segment(text: str) -> tuple[str, list[str]]:
    """One name's expression, and for each `!(...)` in it an expression that the name must not match."""
    pieces: list[str] = []
    negations: dict[int, str] = {}
    groups: list[tuple[str, int]] = []
    at, brackets_close = 0, True
    while at < len(text):
        char = text[at]
        at += 1
        if char == "\\" and at < len(text):
            pieces.append(literal(text[at]))
            at += 1
        elif char in "@?*+!" and text.startswith("(", at) and ")" in text[at:]:
            if len(groups) >= _MAX_NESTING or (char == "!" and groups):
                raise ValueError("The glob nests its groups too deeply, or has !(...) inside another. Simplify it.")
            groups.append((char, len(pieces)))
            at += 1
        elif char == "|" and groups:
            pieces.append("|")
        elif char == ")" and groups:
            kind, start = groups.pop()
            group = f"(?:{''.join(pieces[start:])})"
            if kind == "!":
                negations[start] = group
            pieces[start:] = ["[^/]*" if kind == "!" else group + _REPEAT[kind]]
        elif char in "*?":
            pieces.append("[^/]*" if char == "*" else "[^/]")
        elif char == "[" and brackets_close and (found := _CLASS.match(text, at - 1)):
            pieces.append(_character_class(*found.groups()))
            at = found.end()
        else:
            # After one unclosed "[", looking for the end of each later one would take quadratic time.
            brackets_close &= char != "["
            pieces.append(literal(char))
    if groups or len(negations) > _MAX_NESTING:
        raise ValueError("The glob has an unclosed group, or too many !(...). Close it, or escape it with a backslash.")
    return "".join(pieces), ["".join([*pieces[:at], group, *pieces[at + 1 :]]) for at, group in negations.items()]


def expand_braces(pattern: str) -> list[str]:
    if len(pattern) > MAX_LENGTH or pattern.count("{") > 4 * _MAX_NESTING:
        raise ValueError(f"The glob is over {MAX_LENGTH} characters or {4 * _MAX_NESTING} braces. Shorten it.")
    try:
        texts: list[str] = bracex.expand(pattern, keep_escapes=True, limit=_MAX_ALTERNATIVES)
    except bracex.ExpansionLimitException:
        raise ValueError(f"The glob's braces give over {_MAX_ALTERNATIVES} alternatives. Use fewer.") from None
    if sum(map(len, texts)) > _MAX_TRANSLATED:
        raise ValueError("The glob's braces give too much text. Use fewer.")
    return texts


def translate(pattern: str) -> tuple[str, list[str]]:
    """For a glob without braces: what a path must match, and what it must not."""
    names = re.split("/+", pattern)
    pieces: list[str] = []
    negations: list[tuple[int, str]] = []
    for index, name in enumerate(names):
        end = "/" if index + 1 < len(names) else ""
        if name == "**":
            pieces.append("(?:[^/]+/)*" if end else ".+")
        else:
            wanted, unwanted = _segment(name)
            pieces.append(wanted + end)
            negations += [(index, expression + end) for expression in unwanted]
    if len(negations) > _MAX_NESTING:
        raise ValueError("The glob has too many !(...). Use fewer.")
    return "".join(pieces), ["".join([*pieces[:at], piece, *pieces[at + 1 :]]) for at, piece in negations]


class Glob:
    """A pattern for whole `/`-separated relative paths, safe to take from a caller.

    It has `*`, `**`, `?`, `[a-c]`, `{a,b}`, the groups `@(a|b)` `?()` `*()` `+()` `!()`, a leading `!` and backslash
    escapes. Case matters, and dotfiles are not special. `!()` right after a wildcard excludes a name if any way of
    splitting it fits the group. A pattern that is too large raises ValueError.
    """

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        bare = pattern.lstrip("!")
        self._negated = (len(pattern) - len(bare)) % 2 == 1
        translated = [translate(text.removeprefix("./")) for text in expand_braces(bare)]
        self._plain = compile_any(wanted for wanted, unwanted in translated if not unwanted)
        with_negations = [pair for pair in translated if pair[1]]
        if len(with_negations) > _MAX_NESTING:
            raise ValueError("The glob has too many !(...). Use fewer.")
        self._except = [(compile_any([wanted]), compile_any(unwanted)) for wanted, unwanted in with_negations]
        # A call into RE2 costs more than listing the file did, and the usual pattern is settled by its ending.
        ending = _LITERAL_END.match(bare[::-1])
        self._ending = ending.group()[::-1] if ending else ""
        self._ending_decides = bare == "**/*" + self._ending

    def match(self, path: str) -> bool:
        if not path.endswith(self._ending):
            return self._negated
        found = self._ending_decides or self._plain(path) or any(a(path) and not b(path) for a, b in self._except)
        return found != self._negated

    def __repr__(self) -> str:
        return f"Glob({self.pattern!r})"
