"""Tar shards against WebDataset, a NumPy function against `datasets.map`, and a stream of 2 GB."""

import io
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from common import generated, table
from media import BATCH, SIDE, files
from table_entrants import Batches, Entrant

COLUMNS = ["id", "label", "c1", "c2", "c3"]
STREAM_ROWS, STREAM_BATCH, WIDTH = 500_000, 2000, 1024


def write_shards(folder: Path) -> None:
    paths = files("small")
    for number, ids in enumerate(np.array_split(range(len(paths)), 8)):
        with tarfile.open(folder / f"{number:03}.tar", "w") as tar:
            for row in ids:
                for extension, contents in [("cls", b"%d" % row), ("jpg", paths[row].read_bytes())]:
                    member = tarfile.TarInfo(f"{row:06}.{extension}")
                    member.size = len(contents)
                    tar.addfile(member, io.BytesIO(contents))


def crossed(a: Any, b: Any, c: Any) -> Any:
    """A feature that SQL has no function for."""
    a, b, c = (np.asarray(it, np.float32) for it in (a, b, c))
    return np.sinc(np.hypot(a, b) / (1 + c)).astype(np.float32)


def embeddings() -> Iterator[Any]:
    import pyarrow as pa

    values = np.random.default_rng(0).random(STREAM_BATCH * WIDTH, np.float32)
    for start in range(0, STREAM_ROWS, STREAM_BATCH):
        x = pa.FixedSizeListArray.from_arrays(values + start, WIDTH)
        yield pa.record_batch({"id": np.arange(start, start + STREAM_BATCH), "x": x})


def ours(workload: str) -> Callable[[], Batches]:
    import sql_loader

    options: dict[str, Any] = {"tables": {"t": embeddings}}
    columns = "id, x"
    if workload == "tar":
        options = {"tables": {"t": generated("shards", write_shards)}, "batch": BATCH["small"]}
        columns = f"cls AS id, decode_image(jpg, {SIDE}, resize => {SIDE}) AS image"
    elif workload == "function":
        options = {"tables": {"t": table("clicks")}, "functions": {"crossed": crossed}}
        columns = "id, label, crossed(c1, c2, c3) AS x"
    sql = f"SELECT {columns} FROM t ORDER BY random()"
    loader = sql_loader.Loader(sql, memory="256MiB", **options)
    return lambda: iter(loader)


def webdataset(workload: str) -> Callable[[], Batches]:
    """As its manual has it: Pillow, torchvision's transforms, and batches made in the workers."""
    import torch
    import webdataset as wds
    from torchvision import transforms

    steps = [transforms.Resize(SIDE), transforms.CenterCrop(SIDE), transforms.PILToTensor()]
    shards = sorted(map(str, generated("shards", write_shards).iterdir()))
    samples = wds.WebDataset(shards, shardshuffle=len(shards)).shuffle(1000).decode("pil")
    samples = samples.to_tuple("cls", "jpg").map_tuple(None, transforms.Compose(steps))
    batches = samples.batched(BATCH["small"])
    loader = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=2)
    return lambda: ({"id": ids, "image": images} for ids, images in loader)


def datasets_map(workload: str) -> Callable[[], Batches]:
    """In the files' order, which is less work than a shuffle."""
    import datasets

    datasets.disable_progress_bars()
    cache = tempfile.TemporaryDirectory(dir=table("clicks").parent)
    paths = sorted(map(str, table("clicks").iterdir()))
    rows = datasets.Dataset.from_parquet(paths, columns=COLUMNS, cache_dir=cache.name)
    rows = rows.with_format("numpy").map(
        lambda *columns: {"x": crossed(*columns)},
        input_columns=COLUMNS[2:],
        remove_columns=COLUMNS[2:],
        batched=True,
        batch_size=10_000,
    )

    def epoch(kept: object = cache) -> Batches:
        yield from rows.iter(1024)

    return epoch


def no_loader(workload: str) -> Callable[[], Batches]:
    """What Python and the stream take by themselves, which is not the loader's to limit."""
    return lambda: ({"id": batch["id"]} for batch in embeddings())


ENTRANTS: dict[str, Entrant] = {
    "sql-loader": ours,
    "WebDataset, 2 workers": webdataset,
    "datasets map, not shuffled": datasets_map,
    "the stream alone": no_loader,
}
RIVALS = {
    "tar": ["WebDataset, 2 workers"],
    "function": ["datasets map, not shuffled"],
    "stream": ["the stream alone"],
}


def main() -> None:
    from contest import Entry, options, report

    def entries(workload: str) -> list[Entry]:
        folders = [generated("shards", write_shards), table("clicks")]
        names = ["sql-loader", *RIVALS[workload]]
        return [Entry("any_data", name, workload, folders, 2) for name in names]

    report(entries, options(__doc__, RIVALS).parse_args())


if __name__ == "__main__":
    main()
