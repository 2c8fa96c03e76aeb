"""`safemcp unwrap`: take back what `safemcp wrap` did, and keep every other edit."""

from safemcp.cli._wrap import parser_for_a_file, rewrite_file
from safemcp.wrap.clients._rewrite import Rewrite


def run(prog: str, argv: list[str]) -> int:
    parser = parser_for_a_file(prog, "Give each entry that `safemcp wrap` wrote its own command back.")
    return rewrite_file(parser.parse_args(argv), Rewrite.unwrap)
