"""Visual dialog against PyTorch Datasets that pad, and multi-hot columns against scalar ones."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import IDS, LOADER, ROOT, print_heading, print_row, run_loader, timed, with_tables
from dialogs import stand_in

BATCH = 32
COLUMNS = {
    "one scalar column": "SELECT c6 FROM {clicks}",
    "26 scalar columns": f"SELECT {', '.join(IDS)} FROM {{clicks}}",
    "multi-hot, `ragged`": "SELECT ragged(items) AS items FROM {sessions}",
    "multi-hot, padded": "SELECT items FROM {sessions}",
    "multi-hot of up to 4, `ragged`": "SELECT ragged(items[:4]) AS items FROM {sessions}",
    "multi-hot of up to 4, padded": "SELECT items[:4] AS items FROM {sessions}",
}
Lists = list[list[int]]


def pad_tensors(lists: Lists, length: int) -> Any:
    import torch

    tensors = [torch.tensor(ids[:length], dtype=torch.int64) for ids in lists]
    padded = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)
    return torch.nn.functional.pad(padded, (0, length - padded.shape[1]))


def pad_numpy(lists: Lists, length: int) -> Any:
    import numpy

    padded = numpy.zeros((len(lists), length), numpy.int64)
    for row, ids in enumerate(lists):
        padded[row, : len(ids)] = ids[:length]
    return padded


PADDERS = {"pad_sequence": pad_tensors, "NumPy": pad_numpy}


class Dialogs:
    """A map-style dataset whose texts are tokenized beforehand."""

    def __init__(self, file: str, tokenizer_file: str, pad: Callable[[Lists, int], Any]) -> None:
        from tokenizers import Tokenizer

        data, tokenizer = (
            json.loads(Path(file).read_bytes())["data"],
            Tokenizer.from_file(tokenizer_file).compile(),
        )
        self.dialogs, self.pad = data["dialogs"], pad
        self.questions, self.answers, self.captions = (
            [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
            for texts in (data["questions"], data["answers"], [d["caption"] for d in self.dialogs])
        )

    def __len__(self) -> int:
        return len(self.dialogs)

    def __getitem__(self, index: int) -> dict[str, Any]:
        import numpy

        rounds, history = self.dialogs[index]["dialog"], [self.captions[index]]
        questions = [self.questions[each["question"]] for each in rounds]
        for question, each in zip(questions, rounds[:-1], strict=False):
            history.append(history[-1] + question + self.answers[each["answer"]])
        options = [self.answers[option] for each in rounds for option in each["answer_options"]]
        item = {
            "image_id": self.dialogs[index]["image_id"],
            "answer": numpy.array([each["gt_index"] for each in rounds]),
        }
        for name, lists, shape in [
            ("questions", questions, (10, 20)),
            ("history", history, (10, 400)),
            ("options", options, (10, 100, 20)),
        ]:
            item[name] = self.pad(lists, shape[-1]).reshape(shape)
            lengths = numpy.minimum(list(map(len, lists)), shape[-1])
            item[f"{name}_lengths"] = lengths.reshape(shape[:-1])
        return item


def iterate(file: str, tokenizer: str, padder: str, workers: str) -> None:
    """The measured process: prints the seconds of each of three epochs."""
    from torch.utils.data import DataLoader

    dataset, count = Dialogs(file, tokenizer, PADDERS[padder]), int(workers)
    loader = DataLoader(dataset, BATCH, True, num_workers=count, persistent_workers=count > 0)
    for _ in range(3):
        started = time.perf_counter()
        if sum(len(batch["image_id"]) for batch in loader) != len(dataset):
            raise RuntimeError("an epoch lost dialogs")
        print(time.perf_counter() - started)


def visual_dialog(visdial: Path | None, dialogs: int, threads: int, tokenizer: str) -> None:
    document = json.loads(visdial.read_bytes()) if visdial else stand_in()
    given = document["data"]["dialogs"]
    document["data"]["dialogs"] = [{**given[n % len(given)], "image_id": n} for n in range(dialogs)]
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(document, file)
        file.flush()
        ours = timed(
            [LOADER, ROOT / "queries/visual_dialog.sql", "--stats=/dev/stdout", "--memory=256MiB"]
            + [f"--param=data={file.name}", f"--param=tokenizer={tokenizer}"]
            + [f"--batch={BATCH}", f"--threads={threads}", "--epochs=21"]
        )
        rate = dialogs / statistics.median(json.loads(ours.output)["epoch_seconds"][1:])
        print_heading("Visual dialog", "Later epochs, dialogs/s", "Ours, times as fast", "Peak")
        print_row("sql-loader at 256MiB", f"{rate:,.0f}", "", f"{ours.peak_mib:.0f} MiB")
        for padder in PADDERS:
            for workers in (0, threads):
                run = timed(
                    [sys.executable, __file__, "--iterate", file.name, tokenizer, padder, workers]
                )
                theirs = dialogs / min(map(float, run.output.split()[1:]))
                name = f"DataLoader, {padder}, {workers} workers"
                print_row(name, f"{theirs:,.0f}", f"{rate / theirs:.1f}", "")


def multi_hot(scale: float, threads: int) -> None:
    print_heading("Column", "Values", "Later epochs, ns/value", "Against one", "Against 26")
    costs = []
    for name, query in COLUMNS.items():
        sql = with_tables(query, scale)
        flags = ["--memory=256MiB", f"--threads={threads}", "--epochs=4"]
        stats = run_loader(f"{sql} ORDER BY random()", *flags)
        values = stats["rows"] // 4 * len(stats["tensors"])
        if "items" in sql:
            values = run_loader(f"SELECT unnest(items) FROM ({sql.replace('ragged', '')})")["rows"]
        costs.append((name, values, statistics.median(stats["epoch_seconds"][1:]) / values * 1e9))
    for name, values, cost in costs:
        ratios = [f"{cost / scalar:.2f}" for _, _, scalar in costs[:2]]
        print_row(name, f"{values:,}", f"{cost:.1f}", *ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["dialog", "multi-hot"])
    parser.add_argument(
        "--dialogs", type=int, default=2064, help="default: VisDial's validation set"
    )
    parser.add_argument("--visdial", type=Path, help="a VisDial JSON file; default: a stand-in")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokenizer", help="a tokenizer.json; default: bert-base-uncased's")
    parser.add_argument("--iterate", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.iterate:
        return iterate(*args.iterate)
    if "dialog" in args.names:
        from huggingface_hub import hf_hub_download

        bert = "google-bert/bert-base-uncased"
        tokenizer = args.tokenizer or hf_hub_download(bert, "tokenizer.json")
        visual_dialog(args.visdial, args.dialogs, args.threads, str(Path(tokenizer).absolute()))
        print()
    if "multi-hot" in args.names:
        multi_hot(args.scale, args.threads)


if __name__ == "__main__":
    main()
