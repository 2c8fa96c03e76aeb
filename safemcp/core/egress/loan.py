"""In the proxy, before it confines itself: reading the operator's secrets, and making their stand-ins."""

import secrets
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from safemcp.core.errors import PolicyError
from safemcp.core.policy.secrets import Secret

SHORTEST = 8  # a shorter value would be found in answers by chance
LONGEST = 1 << 14


@dataclass(frozen=True)
class Loan:
    """What the proxy is started with.

    Attributes:
        files: By name, for the secrets that are kept in one. The caller never opens them.
        variables: By name, the values of the others. None is a variable that is not set.
        environment: What commands will get, which must hold no value.
        roots: The operator's trust store: the certificates of each of its files, as PEM.
    """

    places: Sequence[Secret]
    files: Mapping[str, str]
    variables: Mapping[str, str | None] = field(repr=False)
    environment: Mapping[str, str] = field(repr=False)
    roots: Mapping[str, str] = field(repr=False)


class Pair(NamedTuple):
    """They have one length, so an answer keeps its Content-Length."""

    stand_in: bytes
    value: bytes


def read_pairs(loan: Loan) -> dict[str, Pair]:
    """By name. Raises PolicyError."""
    pairs = {}
    for name in dict.fromkeys(place.name for place in loan.places):
        value = _read_value(loan, name)
        if any(value.lower() in place.place.lower() for place in loan.places):  # commands are told the places
            reason = f"What follows {name}= is its value, and should be the host that it is for."
            raise PolicyError("bad-secret", reason, f"Write --secret {name}=HOST. The value stays in the variable.")
        for variable, text in loan.environment.items():
            if value in text and variable != name:
                reason = f"The value of the secret {name} is in the variable {variable} too, where it could be read."
                raise PolicyError("conflict", reason, f"Leave {variable} out, or make that a secret as well.")
        stand_in = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in value)
        pairs[name] = Pair(stand_in.encode(), value.encode())
    return pairs


def _read_value(loan: Loan, name: str) -> str:
    value: str | None
    if path := loan.files.get(name):
        source, value = path, _read_file(path, name)
    else:
        source, value = f"The variable {name}", loan.variables[name]
    if not (value and value.strip()):
        state = "not set" if value is None else "empty"
        remedy = f"Set {name} where the server starts, or keep it in a file and add --secret-file {name}=FILE."
        raise PolicyError("missing-secret", f"{source} is {state}, so there is no secret {name}.", remedy)
    value = value.strip()
    if not (value.isascii() and value.isprintable() and SHORTEST <= len(value) <= LONGEST):
        remedy = f"It must be one line of {SHORTEST} to {LONGEST} ASCII characters. A file holds only that, in UTF-8."
        raise PolicyError("bad-secret", f"{source} does not hold a value that fits in a header.", remedy)
    return value


def _read_file(path: str, name: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(2 * LONGEST)
    except OSError as error:
        reason = f"Cannot read the secret {name} from {path}: {error.strerror}."
        raise PolicyError("missing-secret", reason, "Correct the path.") from None
    if text.startswith((f"{name}=", f"export {name}=")):
        raise PolicyError("bad-secret", f"{path} sets a variable.", f"Keep only the value of {name} in it.")
    return text
