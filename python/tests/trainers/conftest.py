import datetime
import gc
import os
from pathlib import Path

import pytest
import torch
from ranks import RANK, WORLD

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture(scope="session", autouse=True)
def process_group():
    # Trainers collect garbage at each run, and would go through all that was imported.
    gc.freeze()
    if WORLD > 1:
        meeting = f"file://{os.environ['TEST_FOLDER']}/meeting"
        torch.distributed.init_process_group(
            "gloo", meeting, datetime.timedelta(seconds=120), WORLD, RANK
        )


@pytest.fixture(autouse=True)
def alone(monkeypatch, tmp_path, request):
    """In place of the usual one: the ranks share an empty folder, and look as under torchrun."""
    folder = Path(os.environ.get("TEST_FOLDER", tmp_path), request.path.stem, request.node.name)
    folder.mkdir(parents=True, exist_ok=True)
    monkeypatch.chdir(folder)
    if WORLD > 1:
        for name in ("RANK", "LOCAL_RANK"):
            monkeypatch.setenv(name, str(RANK))
        for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            monkeypatch.setenv(name, str(WORLD))
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", "1")
