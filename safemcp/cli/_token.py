"""`safemcp token`: a new bearer token, and the hash of it that goes in a policy file."""

import argparse
import hashlib
import secrets


def run(prog: str, argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog=prog, description="Make a bearer token, and its line for a policy file.")
    parser.parse_args(argv)
    token = secrets.token_urlsafe(32)
    print(f"Give the client: {token}")
    print(f'Put under its principal: tokens = ["sha256:{hashlib.sha256(token.encode()).hexdigest()}"]')
    return 0
