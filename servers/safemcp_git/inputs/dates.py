"""Refusing dates that git would misread. Its parser never fails: what it cannot read silently means "now"."""

import re
from datetime import date

from safemcp import ToolError
from safemcp_git.boundary.arguments import not_option

_MONTHS = "january february march april may june july august september october november december"
_DAYS = "monday tuesday wednesday thursday friday saturday sunday"
_CALENDAR = {word[:length] for word in f"{_MONTHS} {_DAYS}".split() for length in range(3, 10)}
_ANCHOR = re.compile(r"now|yesterday|noon|midnight|(second|minute|hour|day|week|month|year)s?")
_FILLER = re.compile(r"ago|last|at|[ap]m|t|z|st|nd|rd|th|utc|gmt|[ecmp][sd]t|ces?t|bst|jst")
_NUMBER = re.compile(r"one|two|three|four|five|six|seven|eight|nine|ten")
_UNIT = re.compile(r"(\w+)?[ .]*\b(?:second|minute|hour|day|week|month|year)s?\b")
_NUMERIC = re.compile(r"(\d+)[-/.](\d+)[-/.](\d+)")
_TIME = re.compile(r"(\d+):(\d+)(?::(\d+)(?:\.\d+)?)?(?: ?[+-]\d\d:?\d\d)?")


def timestamp(value: str, what: str) -> str:
    """`value`, if git will understand it."""
    not_option(value, what)
    if len(value) > 100 or not _readable(value.strip().lower()):
        raise ToolError(
            f"Invalid {what}: '{value[:100]}' is not a date that git understands. Write it like '2024-01-15T14:30:25', "
            "'2024-01-15', 'Jan 15 2024', '2 weeks ago', 'yesterday' or 'midnight', in the years 1970 to 2099."
        )
    return value


def _readable(text: str) -> bool:
    if re.fullmatch(r"@?[0-9]{9,10}( [+-][0-9]{4})?", text):  # seconds since 1970
        return True
    if not re.fullmatch(r"[a-z0-9 ,.:/+-]+", text):
        return False
    words = re.findall("[a-z]+", text)
    anchors = [word for word in words if word in _CALENDAR or _ANCHOR.fullmatch(word)]
    if not all(word in anchors or _FILLER.fullmatch(word) or _NUMBER.fullmatch(word) for word in words):
        return False
    amounts = _UNIT.findall(text)
    if not all(amount.isdigit() or amount == "last" or _NUMBER.fullmatch(amount) for amount in amounts):
        return False
    times, days = _TIME.findall(text), _NUMERIC.findall(text)
    if any(int(hour) > 24 or int(minute) > 59 or int(second or 0) > 60 for hour, minute, second in times):
        return False
    others = map(int, re.findall(r"\d+", _UNIT.sub(" ", _NUMERIC.sub(" ", _TIME.sub(" ", text)))))
    if not all(number <= 31 or 1970 <= number <= 2099 for number in others):
        return False
    return bool(anchors or times or days) and all(_exists(*map(int, day)) for day in days)


def _exists(first: int, second: int, third: int) -> bool:
    for year, month, day in [(first, second, third), (third, first, second), (third, second, first)]:
        try:
            if 1970 <= date(year, month, day).year <= 2099:
                return True
        except (ValueError, OverflowError):
            continue
    return False
