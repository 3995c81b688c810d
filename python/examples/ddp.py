"""Trains with DistributedDataParallel in two processes, over uneven files and a filter.

Every rank gets the same number of batches, so none waits for ever in an all-reduce.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import sql_loader.torch
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

WORLD = 2
SPEC = """
    SELECT id, [a, b] AS x, CAST(a > b AS FLOAT) AS y
    FROM read_csv($files)
    WHERE id % 7 <> 0
    ORDER BY random()
"""


def write_files(folder: Path) -> None:
    rng, start = np.random.default_rng(0), 0
    for part, rows in enumerate([3000, 11, 0, 700]):
        lines = [
            f"{start + n},{a:.4f},{b:.4f}\n" for n, (a, b) in enumerate(rng.normal(size=(rows, 2)))
        ]
        (folder / f"part-{part}.csv").write_text("id,a,b\n" + "".join(lines))
        start += rows


def train(rank: int, folder: Path) -> None:
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=WORLD)
    # The rank and the world come from the process group. With the cache, one rank runs the query.
    dataset = sql_loader.torch.Dataset(
        SPEC,
        params={"files": folder / "*.csv"},
        batch=64,
        float="f32",
        cache=folder / "cache",
        label="y",
    )
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for epoch in range(3):
        totals = torch.zeros(3, dtype=torch.float64)
        for features, y in DataLoader(dataset, batch_size=None):
            scores = model(features["x"]).squeeze(1)
            loss = torch.nn.functional.binary_cross_entropy_with_logits(scores, y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            totals += torch.tensor([len(y), features["id"].sum(), loss.item() * len(y)])
        dist.all_reduce(totals)
        rows, id_sum, loss_sum = totals.tolist()
        if rank == 0:
            print(
                f"epoch {epoch}: {rows:.0f} rows (ids sum {id_sum:.0f}), loss {loss_sum / rows:.3f}"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    os.environ["LOCAL_WORLD_SIZE"] = str(WORLD)
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder))
        torch.multiprocessing.spawn(train, (Path(folder),), WORLD)
