"""`safemcp schema`: the JSON Schema of the policy file."""

import argparse
import json

from safemcp.config.schema import schema


def run(prog: str, argv: list[str]) -> int:
    argparse.ArgumentParser(prog=prog, description="Print the JSON Schema of the policy file.").parse_args(argv)
    print(json.dumps(schema(), indent=2))
    return 0
