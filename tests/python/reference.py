"""Plain Python versions of the SQL functions, written from their documentation."""

import struct
from collections import Counter
from os.path import commonprefix
from pathlib import Path

import jinja2
import numpy as np
import xxhash
from PIL import Image
from tokenizers import Tokenizer

QUERIES = Path(__file__).resolve().parents[2] / "queries"
BERT, GPT2 = "google-bert/bert-base-uncased", "openai-community/gpt2"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def joined(batches):
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def hashed(*values, salt=0):
    for value in values:
        if isinstance(value, int):
            data = (value % 2**64).to_bytes(8, "little")
        elif isinstance(value, float):
            data = struct.pack("<d", value)
        else:
            data = b"\xff" if value is None else value.encode()
        salt = xxhash.xxh3_64_intdigest(data, salt)
    return salt


def hash_fraction(*values, salt=0):
    return (hashed(*values, salt=salt) >> 11) / 2**53


def vocabulary(values, min_count=1):
    counts = Counter(value for value in values if value is not None)
    kept = sorted((-count, value) for value, count in counts.items() if count >= min_count)
    return {None: 1} | {value: number for number, (_, value) in enumerate(kept, 3)}


def padded(lists, shape, dtype=np.int64):
    """Cuts nested lists to `shape`, and fills them up with zeros on the right."""
    result = np.zeros(shape, dtype)
    for at, item in enumerate(lists[: shape[0]]):
        result[at] = padded(item, shape[1:], dtype) if shape[1:] else item
    return result


def tokenizer_at(path):
    return Tokenizer.from_file(str(path))


def chat(messages, tokenizer, template):
    """A conversation's ids and labels."""
    render = jinja2.Template(template, trim_blocks=True, lstrip_blocks=True).render

    def tokens(count, prompt=False):
        text = render(messages=messages[:count], add_generation_prompt=prompt)
        return tokenizer.encode(text, add_special_tokens=False).ids

    ids = tokens(len(messages))
    labels = [-100] * len(ids)
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            # A token that is partly the prompt's and partly the answer's counts as the answer's.
            start, end = len(commonprefix([tokens(at, prompt=True), ids])), len(tokens(at + 1))
            labels[start:end] = ids[start:end]
    return ids, labels


def pixels(file, height, width, mode="RGB", crop=True):
    """The middle of an image as [C, H, W]."""
    image = Image.open(file).convert(mode)
    scale = min(image.width / width, image.height / height)
    left, top = (image.width - width * scale) / 2, (image.height - height * scale) / 2
    left, top = max(left, 0), max(top, 0)
    box = (left, top, image.width - left, image.height - top) if crop else None
    resized = image.resize((width, height), Image.Resampling.BILINEAR, box)
    return np.atleast_3d(resized).transpose(2, 0, 1).astype(int)
