"""Coverage-guided fuzzing of our parsers, on atheris. docs/fuzzing.md lists the targets and their oracles.

A target is a function of a scratch directory that returns a check, its seeds and some words to splice in. The check
takes an input's fields, and raises on a finding. libFuzzer ends its process, so each target gets its own.
"""

import argparse
import importlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple


class Target(NamedTuple):
    module: str
    fields: int  # of an input
    most_bytes: int  # in an input
    quick_runs: int


TARGETS = {
    "paths": Target("file_targets", 2, 96, 2500),
    "globs": Target("policy_targets", 3, 48, 5000),
    "hosts": Target("policy_targets", 3, 128, 10000),
    "policy": Target("policy_targets", 1, 512, 6000),
    "proxy": Target("proxy_targets", 1, 384, 5000),
    "questions": Target("network_targets", 1, 320, 3000),
    "hellos": Target("network_targets", 1, 256, 3000),
    "replies": Target("network_targets", 1, 256, 2000),
    "upstreams": Target("network_targets", 3, 128, 3000),
    "edits": Target("file_targets", 3, 128, 5000),
    "reads": Target("file_targets", 2, 32, 100),
}
SEPARATOR = b"\x1f"
INSTRUMENTED = ["safemcp", "safemcp_filesystem", "h11", "dns", "tomllib", "bracex"]


def forbid_network(event: str, arguments: tuple[object, ...]) -> None:
    """Inputs name arbitrary hosts, so even broken code must not get to look one up or reach it."""
    if event.startswith("socket.") and event != "socket.__new__":
        raise AssertionError(f"{event} was attempted")


def serve(name: str, scratch: Path, replay: str | None, flags: list[str]) -> None:
    import atheris

    target = TARGETS[name]
    sys.addaudithook(forbid_network)
    (scratch / "world").mkdir()
    with atheris.instrument_imports(include=INSTRUMENTED):
        check, seeds, words = getattr(importlib.import_module(target.module), name)(scratch / "world")

    def run(data: bytes) -> None:
        fields = data.split(SEPARATOR, target.fields - 1)
        missing = target.fields - len(fields)
        check(*fields, *[b""] * missing)

    if replay is not None:
        run(bytes.fromhex(replay))
        return
    (scratch / "corpus").mkdir()
    for index, seed in enumerate(seeds):
        fields = [field.encode() if isinstance(field, str) else field for field in seed]
        (scratch / "corpus" / str(index)).write_bytes(SEPARATOR.join(fields))
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in words)
    (scratch / "words").write_text("".join(f'"{word}"\n' for word in escaped))
    atheris.Setup([name, *flags, f"-dict={scratch}/words", f"{scratch}/corpus"], run)
    atheris.Fuzz()


def fuzz(name: str, options: argparse.Namespace) -> bool:
    target = TARGETS[name]
    bound = ["-seed=1", f"-runs={target.quick_runs}"] if options.quick else [f"-max_total_time={options.seconds}"]
    with tempfile.TemporaryDirectory(prefix="safemcp-fuzz-") as made:
        scratch = Path(made).resolve()
        command = [sys.executable, __file__, name, "--child", str(scratch)]
        if options.replay is not None:
            return subprocess.run([*command, "--replay", options.replay]).returncode == 0
        command += [*bound, f"-max_len={target.most_bytes}", "-timeout=30", "-reload=0"]
        command.append(f"-exact_artifact_path={scratch}/finding")
        environment = {**os.environ, "PYTHONHASHSEED": "0"}
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment)
        log = done.stdout.decode(errors="replace")
        if done.returncode == 0 and (totals := re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", log)):
            print(f"{name}: no finding in {int(totals[1]):,} runs, {int(totals[2]):,} edges covered", flush=True)
            return True
        print(f"{name}: FAILED")
        print("\n".join(line for line in log.splitlines() if not line.startswith(("#", "INFO", "WARNING"))))
        if (scratch / "finding").exists():
            print(f"To repeat it: python {sys.argv[0]} {name} --replay '{(scratch / 'finding').read_bytes().hex()}'")
        return False


def main() -> int:
    parser = argparse.ArgumentParser(description="Fuzz safemcp's parsers. Exits with 1 on a finding.")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"{', '.join(TARGETS)}; by default all")
    parser.add_argument("--quick", action="store_true", help="a fixed seed and count of runs, for CI")
    parser.add_argument("--seconds", type=int, default=120, metavar="N", help="for each target (default: 120)")
    parser.add_argument("--replay", metavar="HEX", help="run one input, as printed with a finding")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    options, flags = parser.parse_known_args()
    if options.child:
        serve(options.targets[0], options.child, options.replay, flags)
        return 0
    if unknown := flags + [name for name in options.targets if name not in TARGETS]:
        parser.error(f"unknown: {' '.join(unknown)}")
    if options.seconds < 1 or not __debug__:
        parser.error("--seconds must be 1 or more, and the oracles need assertions on")
    failed = [name for name in options.targets or TARGETS if not fuzz(name, options)]
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
