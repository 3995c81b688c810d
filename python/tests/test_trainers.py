"""Runs the tests in trainers/ on one rank and on two. Every rank runs all of them, in step."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "trainers"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


@pytest.mark.parametrize("world", [1, 2])
def test_the_trainers(world, tmp_path):
    # A whole suite needs more than one test's patience.
    signal.alarm(1200)
    command = [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider", FOLDER]
    ranks, logs = [], [tmp_path / f"{rank}.log" for rank in range(world)]
    for rank, log in enumerate(logs):
        place = {"TEST_RANK": str(rank), "TEST_WORLD": str(world), "TEST_FOLDER": str(tmp_path)}
        environment = {name: each for name, each in os.environ.items() if "PYTEST" not in name}
        environment |= place | LOOPBACK | {"OMP_NUM_THREADS": "1"}
        with log.open("w") as out:
            ranks.append(subprocess.Popen(command, env=environment, stdout=out, stderr=out))
    try:
        # A rank that fails leaves the other waiting for it.
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.1)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    assert codes == [0] * world, "\n".join(log.read_text() for log in logs)


def test_loaders_may_be_made_before_lightning_launches_its_ranks(python, tmp_path):
    output = python(FOLDER / "launch_lightning.py", tmp_path, OMP_NUM_THREADS="1", **LOOPBACK)
    assert sorted(output.split()) == ["DataLoader:10:5:100"] * 2 + ["Dataset:10:5:100"] * 2
