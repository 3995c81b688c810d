"""The program beside another build of it, in turns: the epochs of each workload, and streaming."""

import argparse
import hashlib
import json
import subprocess
from pathlib import Path

from common import LOADER, QUERIES, medians, print_heading, print_row, shuffled, timed

MEMORY = ("--memory", "256MiB")


def epochs(program: Path, workload: str, shuffle: str) -> dict[str, float]:
    count = 1 if shuffle == "streaming" else 3
    flags = ["--shuffle", shuffle, "--epochs", count, "--stats", "/dev/stdout", *MEMORY]
    stats = json.loads(timed([program, "-c", shuffled(workload), *flags]).output)
    later = stats["epoch_seconds"][1:]
    times = {"first": stats["seconds"] - sum(later)}
    return times | ({"later": sum(later) / len(later)} if later else {})


def streamed_ids(program: Path) -> str:
    flags = ["--shuffle", "streaming", "--tensors", "id", "--out", "-", *MEMORY]
    command = [str(program), "-c", shuffled("clicks"), *flags]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    return hashlib.sha256(output).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other build's `loader`")
    parser.add_argument("names", nargs="*", default=list(QUERIES))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print_heading("Workload", "Shuffle", "Epoch", "The other", "This", "Ratio")
    for case in [*((name, "global") for name in args.names), ("clicks", "streaming")]:
        turns = [[epochs(it, *case) for it in (args.other, LOADER)] for _ in range(args.repeats)]
        other, this = map(medians, zip(*turns, strict=True))
        for epoch, seconds in this.items():
            ratio = seconds / other[epoch]
            print_row(*case, epoch, f"{other[epoch]:.2f} s", f"{seconds:.2f} s", f"{ratio:.2f}")
    print("\nThe streamed order is the same:", streamed_ids(args.other) == streamed_ids(LOADER))


if __name__ == "__main__":
    main()
