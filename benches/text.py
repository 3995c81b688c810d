"""A corpus in JSON Lines, tokenized, shuffled and packed with `concat` to 32 sequences of 1,024."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from common import generated
from table_entrants import Batches, Entrant

MODELS = {
    "gpt2": "openai-community/gpt2",
    "llama": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "t5": "google-t5/t5-small",
}
FILES, DOCUMENTS_PER_FILE = 40, 10_000
BATCH, LENGTH = 32, 1024
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def tokenizer_file(workload: str) -> Path:
    def write(folder: Path) -> None:
        from huggingface_hub import hf_hub_download

        saved = Path(hf_hub_download(MODELS[workload], "tokenizer.json"))
        (folder / "tokenizer.json").write_bytes(saved.read_bytes())

    return generated(f"tokenizer-{workload}", write) / "tokenizer.json"


def vocabulary(workload: str) -> dict[str, int]:
    return dict(json.loads(tokenizer_file(workload).read_bytes())["model"]["vocab"])


def write_corpus(folder: Path) -> None:
    """GPT-2's words, drawn as Zipf's law has them."""
    words = np.array([it.removeprefix("Ġ") for it in vocabulary("gpt2") if it.isalpha()][256:])
    random = np.random.default_rng(0)
    for part in range(FILES):
        lengths = np.clip(random.lognormal(4.8, 0.7, DOCUMENTS_PER_FILE), 5, 600).astype(int)
        draws = ((len(words) ** random.random(n)).astype(int) - 1 for n in lengths)
        lines = (json.dumps({"text": " ".join(words[draw]) + "."}) + "\n" for draw in draws)
        (folder / f"part-{part}.jsonl").write_text("".join(lines))


def corpus() -> Path:
    return generated("corpus", write_corpus)


def ours(workload: str) -> Callable[[], Batches]:
    import sql_loader

    sql = "SELECT tokenize(text, $tokenizer) AS ids FROM $data ORDER BY random()"
    params = {"tokenizer": str(tokenizer_file(workload)), "data": str(corpus() / "*.jsonl")}
    loader = sql_loader.Loader(
        sql, params=params, memory="256MiB", batch=BATCH, pack=LENGTH, pack_mode="concat"
    )
    return lambda: iter(loader)


def shuffled_texts() -> Iterator[list[str]]:
    """All are held in memory."""
    import pyarrow as pa
    import pyarrow.json

    texts = pa.concat_tables(map(pyarrow.json.read_json, corpus().glob("*.jsonl")))["text"]
    texts, order = texts.combine_chunks(), np.random.default_rng().permutation(len(texts))
    return (texts.take(rows).to_pylist() for rows in np.array_split(order, len(texts) // 1000))


def packed(chunks: Iterator[Any]) -> Batches:
    left, size = np.zeros(0, np.int64), BATCH * LENGTH
    for ids in chunks:
        left = np.concatenate([left, ids])
        while len(left) >= size:
            yield {"ids": left[:size].reshape(-1, LENGTH)}
            left = left[size:]


def with_tokenizers(workload: str) -> Callable[[], Batches]:
    """It has threads of its own."""
    from tokenizers import Tokenizer

    loaded = Tokenizer.from_file(str(tokenizer_file(workload))).compile()

    def encode(texts: list[str]) -> Any:
        return np.concatenate([np.from_dlpack(it.ids_dlpack) for it in loaded.encode_batch(texts)])

    return lambda: packed(map(encode, shuffled_texts()))


def with_tiktoken(workload: str) -> Callable[[], Batches]:
    """On two threads, with the same vocabulary."""
    import tiktoken

    # Bytes that are not printable are spelled with the letters from U+0100.
    others = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
    spelled = {256 + place: byte for place, byte in enumerate(others)}
    ranks = {it.translate(spelled).encode("latin-1"): n for it, n in vocabulary(workload).items()}
    loaded = tiktoken.Encoding("", pat_str=GPT2_PATTERN, mergeable_ranks=ranks, special_tokens={})

    def encode(texts: list[str]) -> Any:
        return np.concatenate([loaded.encode_to_numpy(it, disallowed_special=()) for it in texts])

    return lambda: packed(ThreadPoolExecutor(2).map(encode, shuffled_texts()))


ENTRANTS: dict[str, Entrant] = {
    "sql-loader": ours,
    "tokenizers": with_tokenizers,
    "tiktoken": with_tiktoken,
}


def main() -> None:
    from contest import Entry, options, report

    def entries(workload: str) -> list[Entry]:
        names = [name for name in ENTRANTS if name != "tiktoken" or workload == "gpt2"]
        folders = [corpus(), tokenizer_file(workload).parent]
        return [Entry("text", name, workload, folders) for name in names]

    report(entries, options(__doc__, MODELS).parse_args())


if __name__ == "__main__":
    main()
