"""What a result must say about encodings. Each note becomes a content block of its own."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from safemcp_filesystem.text.encoding import Encoding, marked_codec

_MAX_LISTED = 10
_MAX_NAME = 300


def guessed(encoding: Encoding) -> list[str]:
    """The note, if there is one, for a result that rests on one file's encoding."""
    if encoding.basis != "guess":
        return []
    return [
        f"The file's encoding was guessed to be {encoding.codec}. "
        "If the text looks wrong, name the right one in the encoding argument."
    ]


def guessed_for_files(codecs: Mapping[str, str], first: Collection[str] = ()) -> list[str]:
    """The same, from the codec guessed for each path. If not all can be listed, those in `first` are."""
    if not codecs:
        return []
    paths: defaultdict[str, list[str]] = defaultdict(list)
    for path in sorted(codecs, key=lambda path: path not in first):
        paths[codecs[path]].append(path)
    guesses = "; ".join(f"{codec} for {listed(paths[codec])}" for codec in paths)
    return [
        f"The encoding was guessed to be {guesses}. "
        "If text looks wrong or is not found, name the right one in the encoding argument."
    ]


def damaged(codec: str, where: str = "the file") -> str:
    return (
        f"Some bytes of {where} are not valid {codec}, and show as U+FFFD. "
        "If it is in another encoding, name that in the encoding argument."
    )


def listed(paths: list[str]) -> str:
    """The first few of some paths, which are spelled for display already."""
    names = paths[:_MAX_LISTED]
    text = ", ".join(name if len(name) <= _MAX_NAME else "…" + name[-_MAX_NAME:] for name in names)
    return f"{text} and {len(paths) - len(names)} more" if len(paths) > len(names) else text


def converted(old: Encoding, data: bytes) -> list[str]:
    """The note, if there is one, for replacing a file with this UTF-8 where the caller named no encoding."""
    lost_bom = old.basis == "bom" and marked_codec(data) is None
    if old.codec == "utf-8":
        if lost_bom:
            return ['The file had a BOM, and now has none. To keep it, write it again with encoding="utf-8-sig".']
        return []
    was = f"was guessed to be {old.codec}" if old.basis == "guess" else f"was {old.codec} with a BOM"
    # The file no longer shows its byte order or its BOM, so the advice must carry both.
    advice = f'encoding="{old.codec}"'
    if lost_bom:
        advice += " and U+FEFF as the first character"
    return [f"The file's encoding {was}, and is now UTF-8. To keep the old one, write it again with {advice}."]
