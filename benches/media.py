"""ImageNet's training recipe on JPEGs of two sizes, and padded clips of FLAC, from loose files.

The recipe is `RandomResizedCrop(224)`, a flip and `Normalize`, as float32 in batches of 64.
"""

import io
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from common import generated
from table_entrants import Batches, Entrant

SIZES = {"small": (500, 375), "large": (2000, 1500)}
COUNTS = {"small": 6400, "large": 960, "audio": 3200}
BATCH = {"small": 64, "large": 64, "audio": 32}
# The files are links to so many, which no loader notices.
DISTINCT = 64
SIDE, RATE, WORKERS = 224, 16_000, 2
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def jpeg(random: np.random.Generator, size: tuple[int, int]) -> bytes:
    """Noise at five scales, which at quality 90 takes 1.6 bits a pixel, as a photograph might."""
    from PIL import Image

    width, height = (int(side * random.uniform(0.9, 1.1)) for side in size)
    pixels = np.full((height, width, 3), 128, np.float32)
    for cell, contrast, has_colour in [(128, 50, 1), (32, 22, 1), (8, 12, 0), (3, 8, 0), (1, 3, 0)]:
        noise = random.normal(128, 40, (height // cell + 1, width // cell + 1, 3))
        layer = Image.fromarray(noise.clip(0, 255).astype(np.uint8))
        layer = layer if has_colour else layer.convert("L").convert("RGB")
        smooth = np.asarray(layer.resize((width, height), Image.Resampling.BICUBIC), np.float32)
        pixels += (smooth - 128) * contrast / 40
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
    return file.getvalue()


def flac(random: np.random.Generator) -> bytes:
    """A tone that swells and fades over some noise, for 2 to 16 seconds."""
    import soundfile

    times = np.arange(int(random.uniform(2, 16) * RATE)) / RATE
    tone = np.sin(2 * np.pi * random.uniform(100, 300) * times) * np.sin(3 * times) ** 2
    file = io.BytesIO()
    soundfile.write(file, 0.3 * tone + random.normal(0, 0.003, len(times)), RATE, format="FLAC")
    return file.getvalue()


def folder_of(workload: str) -> Path:
    def write(folder: Path) -> None:
        random, suffix = np.random.default_rng(0), "jpg" if workload in SIZES else "flac"
        paths = [folder / f"{number:05}.{suffix}" for number in range(COUNTS[workload])]
        for path in paths[:DISTINCT]:
            path.write_bytes(jpeg(random, SIZES[workload]) if workload in SIZES else flac(random))
        for number, path in enumerate(paths[DISTINCT:]):
            os.link(paths[number % DISTINCT], path)

    return generated(f"media-{workload}", write)


def files(workload: str) -> list[Path]:
    return sorted(folder_of(workload).iterdir())


def ours(workload: str) -> Callable[[], Batches]:
    import sql_loader

    call = f"""decode_image(bytes, {SIDE}, crop => 'random', min_area => 0.08,
        aspect => [0.75, 1.3333], flip => true, mean => {MEAN}, std => {STD})"""
    call = call if workload in SIZES else "decode_audio(bytes)"
    sql = f"SELECT {call} AS x FROM read_files($files) ORDER BY random()"
    params = {"files": str(folder_of(workload) / "*")}
    loader = sql_loader.Loader(sql, params=params, batch=BATCH[workload], memory="256MiB")
    return lambda: iter(loader)


@cache
def recipe() -> Any:
    import torch
    from torchvision.transforms import v2

    # The loaders have their own workers or threads.
    torch.set_num_threads(1)
    steps = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip(), v2.ToImage()]
    return v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])


def decoded(contents: bytes) -> Any:
    """An image stays a tensor of bytes until it is resized, as torchvision's manual advises."""
    import torch

    if contents.startswith(b"fLaC"):
        import soundfile

        return torch.from_numpy(soundfile.read(io.BytesIO(contents), dtype="float32")[0])
    from torchvision.io import decode_jpeg

    return recipe()(decode_jpeg(torch.frombuffer(contents, dtype=torch.uint8)))


def decoded_by_pillow(contents: bytes) -> Any:
    from PIL import Image

    return recipe()(Image.open(io.BytesIO(contents)).convert("RGB"))


def collated(samples: list[Any]) -> dict[str, Any]:
    import torch

    if samples[0].ndim > 1:
        return {"x": torch.utils.data.default_collate(samples)}
    lengths = torch.tensor([len(it) for it in samples])
    return {"x": torch.nn.utils.rnn.pad_sequence(samples, batch_first=True), "lengths": lengths}


def data_loader(decode: Callable[[bytes], Any]) -> Entrant:
    def start(workload: str) -> Callable[[], Batches]:
        from torch.utils.data import DataLoader

        def collate(paths: list[Path]) -> dict[str, Any]:
            return collated([decode(path.read_bytes()) for path in paths])

        if workload in SIZES:
            recipe()
        workers = {"num_workers": WORKERS, "persistent_workers": True}
        loader = DataLoader(files(workload), BATCH[workload], True, collate_fn=collate, **workers)
        return lambda: iter(loader)

    return start


def grain(workload: str) -> Callable[[], Batches]:
    """On threads, which need no copy between processes."""
    import grain

    samples = grain.MapDataset.source(files(workload)).shuffle(0)
    samples = samples.map(lambda path: decoded(path.read_bytes()))
    batches = samples.batch(BATCH[workload], batch_fn=collated)
    return lambda: iter(batches.to_iter_dataset(grain.ReadOptions(WORKERS, 2 * WORKERS)))


def spdl(workload: str) -> Callable[[], Batches]:
    """With the others' decoders, since its own need FFmpeg's libraries."""
    from spdl.pipeline import PipelineBuilder

    def epoch() -> Batches:
        paths = files(workload)
        order = np.random.default_rng().permutation(len(paths))
        steps = PipelineBuilder().add_source(order)
        steps = steps.pipe(lambda at: decoded(paths[at].read_bytes()), concurrency=WORKERS)
        steps = steps.aggregate(BATCH[workload]).pipe(collated).add_sink(2 * WORKERS)
        pipeline = steps.build(num_threads=WORKERS + 1)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch


def chunks(workload: str) -> Path:
    """The files in LitData's own format."""

    def write(folder: Path) -> None:
        import litdata

        paths, settings = files(workload), {"num_workers": 1, "start_method": "fork"}
        litdata.optimize(Path.read_bytes, paths, str(folder), chunk_bytes="64MB", **settings)

    return generated(f"media-{workload}-litdata", write)


def litdata(workload: str) -> Callable[[], Batches]:
    import litdata

    if workload in SIZES:
        recipe()
    samples = litdata.StreamingDataset(str(chunks(workload)), shuffle=True, transform=decoded)
    loader = litdata.StreamingDataLoader(
        samples, batch_size=BATCH[workload], num_workers=WORKERS, collate_fn=collated
    )
    return lambda: iter(loader)


ENTRANTS: dict[str, Entrant] = {
    "sql-loader": ours,
    "torch DataLoader": data_loader(decoded),
    "torch DataLoader, Pillow": data_loader(decoded_by_pillow),
    "Grain": grain,
    "SPDL": spdl,
    "LitData": litdata,
}


def main() -> None:
    from contest import Entry, converted, options, report

    args = options(__doc__, COUNTS).parse_args()

    def entries(workload: str) -> list[Entry]:
        names = [name for name in ENTRANTS if workload in SIZES or "Pillow" not in name]
        found = [Entry("media", name, workload, [folder_of(workload)], 2) for name in names]
        if "LitData" not in args.without:
            found[-1].folders = [converted("media", f"chunks({workload!r})")]
        return found

    report(entries, args)


if __name__ == "__main__":
    main()
