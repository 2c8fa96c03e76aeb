"""What the audit reports: a finding, or input that it could not read."""

from dataclasses import dataclass, field, replace
from enum import IntEnum


class Severity(IntEnum):
    INFO = 0
    LOW = 1
    MEDIUM = 2
    HIGH = 3
    CRITICAL = 4

    def __str__(self) -> str:
        return self.name.lower()


NOTE = "note"  # In place of a rule: something worth knowing that is not a finding.


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    line: int  # From 1; 0 where there is no file to point into.
    message: str
    fix: str
    subject: str = ""  # The service, container, role or server, as a waiver names it.
    file: str = ""  # Left empty, it becomes the file being audited.
    secret: str = field(default="", repr=False)  # Never shown: the runner removes it from every other finding too.


class Unreadable(Exception):
    """Input that was not audited. The reason gives cause and remedy, and never quotes a value from the file.

    Raise it to give up on a file; yield it from `audit` to report one part and carry on.
    """

    def __init__(self, reason: str, line: int = 0, file: str = "") -> None:
        super().__init__(reason)
        self.reason, self.line, self.file = reason, line, file


class UnsetVariable(Unreadable):
    """A setting that hangs on a variable with no value. A project that includes the file may give it one."""


def placed(item: Finding | Unreadable, file: str, line: int) -> Finding | Unreadable:
    if isinstance(item, Finding):
        return replace(item, file=file, line=line)
    return type(item)(item.reason, line, file)
