"""The loaders that are compared on text and images, and the generated data that they read.

Text is tokenized for GPT-2, shuffled, and packed into sequences of 1,024 in batches of 32.
The peers pack by joining and cutting, which is less work than keeping documents whole.
Images are JPEGs of 400 x 300, whose middle is resized to 224 x 224, in shuffled batches of 64.
"""

import io
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from common import generated
from table_entrants import Batches, Entrant

DOCUMENTS, IMAGES, FILES = 80_000, 8_000, 8
LENGTH, SIDE = 1024, 224
BATCH = {"text": 32, "images": 64}


def write_text(folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from huggingface_hub import hf_hub_download

    saved = Path(hf_hub_download("openai-community/gpt2", "tokenizer.json")).read_bytes()
    (folder / "tokenizer.json").write_bytes(saved)
    tokens = json.loads(saved)["model"]["vocab"]
    words = np.array([token.removeprefix("Ġ") for token in tokens if token.isalpha()][256:])
    random = np.random.default_rng(0)
    for part in range(FILES):
        lengths = np.clip(random.lognormal(4.8, 0.7, DOCUMENTS // FILES), 5, 600).astype(int)
        draws = ((len(words) ** random.random(n)).astype(int) - 1 for n in lengths)
        texts = [" ".join(words[draw]) + "." for draw in draws]
        pq.write_table(pa.table({"text": texts}), folder / f"part-{part}.parquet")


def write_images(folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from PIL import Image

    random = np.random.default_rng(0)

    def jpeg() -> bytes:
        coarse = Image.fromarray(random.integers(0, 256, (18, 24, 3), np.uint8))
        smooth = np.asarray(coarse.resize((400, 300), Image.Resampling.BICUBIC))
        grain = random.integers(0, 16, (300, 400, 1), np.uint8)
        file = io.BytesIO()
        Image.fromarray(np.minimum(smooth, 240) + grain).save(file, "JPEG", quality=85)
        return file.getvalue()

    for part, ids in enumerate(np.split(np.arange(IMAGES), FILES)):
        rows = pa.table({"id": ids, "jpeg": [jpeg() for _ in ids]})
        pq.write_table(rows, folder / f"part-{part}.parquet", row_group_size=100)


def folder_of(workload: str) -> Path:
    return generated(workload, write_text if workload == "text" else write_images)


def files(workload: str) -> list[str]:
    return sorted(map(str, folder_of(workload).glob("*.parquet")))


def sql_loader(workload: str) -> Callable[[], Batches]:
    import sql_loader

    options: dict[str, Any] = {"params": {"data": str(folder_of(workload) / "*.parquet")}}
    columns = f"id, decode_image(jpeg, {SIDE}) AS image"
    if workload == "text":
        columns, options["pack"] = "tokenize(text, $tokenizer) AS ids", LENGTH
        options["params"]["tokenizer"] = str(folder_of(workload))
    sql = f"SELECT {columns} FROM $data ORDER BY random()"
    loader = sql_loader.Loader(sql, batch=BATCH[workload], memory="256MiB", **options)
    return lambda: iter(loader)


def tokenizer(folder: Path) -> Callable[[list[str]], Any]:
    from tokenizers import Tokenizer

    loaded = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    return lambda texts: np.concatenate(
        [np.from_dlpack(encoding.ids_dlpack) for encoding in loaded.encode_batch(texts)]
    )


def packed(chunks: Iterable[Any]) -> Batches:
    left, size = np.zeros(0, np.int64), BATCH["text"] * LENGTH
    for ids in chunks:
        left = np.concatenate([left, ids])
        while len(left) >= size:
            yield {"ids": left[:size].reshape(-1, LENGTH)}
            left = left[size:]


def decoded(ids: Any, jpegs: list[bytes]) -> dict[str, Any]:
    from PIL import Image

    images = np.empty((len(jpegs), 3, SIDE, SIDE), np.uint8)
    for planes, jpeg in zip(images, jpegs, strict=True):
        image = Image.open(io.BytesIO(jpeg))
        middle = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, (50, 0, 350, 300))
        planes[:] = np.asarray(middle).transpose(2, 0, 1)
    return {"id": np.array(ids), "image": images}


def torch(workload: str) -> Callable[[], Batches]:
    """The table is held in memory, and two forked workers take random rows of it."""
    import pyarrow.parquet as pq
    import torch.utils.data as data

    rows = pq.read_table(files(workload)).combine_chunks()
    encode = tokenizer(folder_of("text")) if workload == "text" else None

    def collate(numbers: list[int]) -> Any:
        chosen = rows.take(numbers).to_pydict()
        if encode:
            return encode(chosen["text"])
        return data.default_convert(decoded(chosen["id"], chosen["jpeg"]))

    size = 1000 if encode else BATCH[workload]
    loader = data.DataLoader(range(len(rows)), size, True, num_workers=2, collate_fn=collate)
    return lambda: packed(loader) if encode else iter(loader)


def datasets(workload: str) -> Callable[[], Batches]:
    """Streaming. The tokenizer has threads of its own, and images are decoded on two."""
    from concurrent.futures import ThreadPoolExecutor

    import datasets

    def epoch() -> Batches:
        stream = datasets.load_dataset("parquet", data_files=files(workload), streaming=True)
        shuffled = stream["train"].shuffle(seed=0, buffer_size=10_000)
        if workload == "text":
            encode = tokenizer(folder_of("text"))
            return packed(encode(rows["text"]) for rows in shuffled.iter(1000))
        chunks = shuffled.iter(BATCH[workload])
        return ThreadPoolExecutor(2).map(lambda rows: decoded(rows["id"], rows["jpeg"]), chunks)

    return epoch


ENTRANTS: dict[str, Entrant] = {
    "sql-loader": sql_loader,
    "torch DataLoader": torch,
    "datasets": datasets,
}
