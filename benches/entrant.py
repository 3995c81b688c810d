"""Runs one loader on one workload in this process, for `contest.py`.

usage: entrant.py MODULE ENTRANT WORKLOAD EPOCHS STARTED LIMIT [FILE FOR THE FIRST EPOCH'S IDS]
"""

import importlib
import json
import sys
import time
from pathlib import Path

import numpy as np


def main(
    module: str, name: str, workload: str, epochs: str, started: str, limit: str, ids: str = ""
) -> None:
    """Prints when the first batch came and each epoch ended, in seconds since `started`.

    The first epoch is cut short at the first batch that comes after `limit` seconds.
    """
    epoch = importlib.import_module(module).ENTRANTS[name](workload)
    first_batch, ends, rows, is_cut = None, [], 0, False
    deadline = float(started) + float(limit)
    with open(ids or "/dev/null", "wb", buffering=1 << 20) as kept:
        for batch in epoch():
            first_batch = first_batch or time.time() - float(started)
            rows += len(next(iter(batch.values())))
            if ids and "id" in batch:
                kept.write(np.asarray(batch["id"]).astype(np.int32).tobytes())
            if is_cut := time.time() > deadline:
                break
    ends.append(time.time() - float(started))
    for _ in range(0 if is_cut else int(epochs) - 1):
        sum(len(next(iter(batch.values()))) for batch in epoch())
        ends.append(time.time() - float(started))
    peak_kib = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    result = {"first_batch": first_batch, "ends": ends, "rows": rows, "is_cut": is_cut}
    print(json.dumps(result | {"peak_mib": peak_kib / 1024}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
