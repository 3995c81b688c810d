#!/usr/bin/env python3
"""Write the small, made-up data in data/ that the specs here run on."""

import csv
import io
import json
import random
import string
import tarfile
import wave
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageDraw

DATA = Path(__file__).parent / "data"
THINGS = ["card", "parcel", "refund", "invoice", "order"]
INTENTS = {
    "late": [
        "my {} is late",
        "where is my {}?",
        "i am still waiting for the {}, when will it come?",
    ],
    "cancel": [
        "cancel my {}",
        "please stop the {} today",
        "i do not want the {}, can you cancel it?",
    ],
    "wrong": ["my {} is wrong", "this is not the {} that i asked for, please send a new one"],
}
REPLIES = {
    "late": "sorry, your {} will come today.",
    "cancel": "done, i have stopped your {}.",
    "wrong": "sorry, i will send a new {}.",
}
COLOURS = ["red", "green", "blue", "black", "white"]
QUESTIONS = ["is there a {} in it?", "what colour is the {}?", "can you see a big {}?"]
ANSWERS = [
    "yes",
    "no",
    "i can not tell",
    *COLOURS,
    *(f"it is {colour}, i think" for colour in COLOURS),
]
SHAPES = ["box", "disc", "line"]
TEMPLATE = (
    "{% for message in messages %}"
    "[{{ message.role | upper }}] {{ message.content }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}[ASSISTANT] {% endif %}"
)


def write_csv(name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with (DATA / name).open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])


def clicks(rng: random.Random) -> None:
    def row(number: int) -> list[object]:
        counts = [
            int(rng.lognormvariate(1, 1.5)) - 1 if rng.random() > 0.2 else "" for _ in range(13)
        ]
        ids = [
            f"k{int((2 + 3 * at) ** rng.random())}" if rng.random() > 0.05 else ""
            for at in range(26)
        ]
        return [number, int(rng.random() < 0.25), *counts, *ids]

    header = ["id", "label", *(f"i{n}" for n in range(1, 14)), *(f"c{n}" for n in range(1, 27))]
    write_csv("clicks.csv", header, map(row, range(200)))


def events(rng: random.Random) -> None:
    rows = (
        [n, int(30 ** rng.random()), int(200 ** rng.random()), 1_700_000_000 + n // 3]
        for n in range(600)
    )
    write_csv("events.csv", ["id", "user_id", "item_id", "ts"], rows)
    np.save(
        DATA / "items.npy",
        np.array([[rng.gauss(0, 1) for _ in range(8)] for _ in range(200)], np.float32),
    )


def texts(rng: random.Random) -> None:
    rows = [
        (form.format(thing), intent)
        for intent, forms in INTENTS.items()
        for form in forms
        for thing in THINGS
    ]
    write_csv("intents.csv", ["text", "category"], rows)
    with (DATA / "chat.jsonl").open("w") as file:
        for _ in range(60):
            messages = [{"role": "system", "content": "you help with orders."}] * (
                rng.random() < 0.3
            )
            for intent in rng.sample(list(INTENTS), rng.randint(1, 3)):
                thing = rng.choice(THINGS)
                messages.append(
                    {"role": "user", "content": rng.choice(INTENTS[intent]).format(thing)}
                )
                messages.append({"role": "assistant", "content": REPLIES[intent].format(thing)})
            print(json.dumps({"messages": messages}), file=file)


def corpora(rng: random.Random) -> None:
    def sentence() -> str:
        forms = [*sum(INTENTS.values(), []), *REPLIES.values()]
        return rng.choice(forms).format(rng.choice(THINGS))

    def statement() -> str:
        return f"{rng.choice(THINGS)}.{rng.choice(COLOURS)} = {rng.randrange(100)}"

    kinds = [("web", sentence, 60, 5), ("code", statement, 30, 8), ("books", sentence, 4, 80)]
    for name, line, documents, most_lines in kinds:
        with (DATA / f"{name}.jsonl").open("w") as file:
            for _ in range(documents):
                text = "\n".join(line() for _ in range(rng.randint(1, most_lines)))
                print(json.dumps({"text": text}), file=file)


def preferences(rng: random.Random) -> None:
    with (DATA / "preferences.jsonl").open("w") as file:
        for _ in range(24):
            thing, (intent, other) = rng.choice(THINGS), rng.sample(list(INTENTS), 2)
            question = rng.choice(INTENTS[intent]).format(thing)
            row = {"prompt": [{"role": "user", "content": question}]}
            for side, reply in [("chosen", intent), ("rejected", other)]:
                row[side] = [{"role": "assistant", "content": REPLIES[reply].format(thing)}]
            print(json.dumps(row), file=file)


def entities(rng: random.Random) -> None:
    """Tags are 0 outside a name, 1 for its first word and 2 for the others."""
    with (DATA / "entities.jsonl").open("w") as file:
        for _ in range(24):
            name = rng.sample(["Ada", "Bo", "Cyrus", "Dee", "Emeka"], rng.randint(1, 2))
            before, after = ["please", "send"], ["a", "new", rng.choice(THINGS)]
            tags = [0, 0, *[1, 2][: len(name)], 0, 0, 0]
            print(json.dumps({"tokens": before + name + after, "ner_tags": tags}), file=file)


def dialogs(rng: random.Random) -> None:
    questions = [form.format(thing) for form in QUESTIONS for thing in SHAPES + THINGS]

    def one_round() -> dict[str, object]:
        options, right = rng.choices(range(len(ANSWERS)), k=100), rng.randrange(100)
        question = rng.randrange(len(questions))
        return {
            "question": question,
            "answer": options[right],
            "answer_options": options,
            "gt_index": right,
        }

    def dialog(number: int) -> dict[str, object]:
        caption = f"a {rng.choice(COLOURS)} {rng.choice(SHAPES)}"
        return {"image_id": number, "caption": caption, "dialog": [one_round() for _ in range(10)]}

    data = {
        "questions": questions,
        "answers": ANSWERS,
        "dialogs": [dialog(number) for number in range(4)],
    }
    (DATA / "dialogs.json").write_text(json.dumps({"data": data}, separators=(",", ":")) + "\n")


def shapes(rng: random.Random) -> None:
    rows = []
    for shape in SHAPES:
        (DATA / "shapes" / shape).mkdir(parents=True, exist_ok=True)
        for number in range(3):
            image = Image.new("RGB", (rng.randint(32, 64), rng.randint(32, 64)), "white")
            pen, corners = ImageDraw.Draw(image), (rng.randint(2, 12), rng.randint(2, 12), 30, 30)
            {"box": pen.rectangle, "disc": pen.ellipse, "line": pen.line}[shape](
                corners, fill=rng.choice(COLOURS[:4])
            )
            image.save(DATA / "shapes" / shape / f"{number}.png")
            image.save(jpeg := io.BytesIO(), "JPEG", quality=90)
            rows.append({"id": len(rows), "image": jpeg.getvalue(), "label": SHAPES.index(shape)})
    pq.write_table(pa.Table.from_pylist(rows), DATA / "shapes.parquet")


def masks(rng: random.Random) -> None:
    """Pictures with a box and a disc, and for each a PNG with a palette of their classes."""
    rows = []
    for number in range(6):
        mask = Image.new("P", (rng.randint(40, 64), rng.randint(40, 64)))
        mask.putpalette([255, 255, 255, 200, 30, 30, 30, 30, 200])
        pen = ImageDraw.Draw(mask)
        pen.rectangle((rng.randint(2, 9), rng.randint(2, 9), 22, 22), fill=1)
        pen.ellipse((18, 18, rng.randint(28, 39), rng.randint(28, 39)), fill=2)
        mask.convert("RGB").save(jpeg := io.BytesIO(), "JPEG", quality=90)
        mask.save(png := io.BytesIO(), "PNG")
        rows.append({"id": number, "image": jpeg.getvalue(), "mask": png.getvalue()})
    pq.write_table(pa.Table.from_pylist(rows), DATA / "masks.parquet")


def captions(rng: random.Random) -> None:
    (DATA / "captions").mkdir(exist_ok=True)
    rows = pq.read_table(DATA / "shapes.parquet").to_pylist()
    for shard in range(2):
        with tarfile.open(DATA / f"captions/{shard:03}.tar", "w") as tar:
            for row in rows[shard:6:2]:
                text = f"can you see a {SHAPES[row['label']]}?".encode()
                about = json.dumps({"similarity": rng.randint(25, 60) / 100}).encode()
                for extension, contents in [("jpg", row["image"]), ("json", about), ("txt", text)]:
                    member = tarfile.TarInfo(f"{row['id']:04}.{extension}")
                    member.size = len(contents)
                    tar.addfile(member, io.BytesIO(contents))


def speech(rng: random.Random) -> None:
    """Tones that stand for speech, a tenth of a second for each word."""
    (DATA / "speech").mkdir(exist_ok=True)
    rows = []
    for number in range(6):
        text = rng.choice(sum(INTENTS.values(), [])[:5]).format(rng.choice(THINGS))
        pitches = np.repeat([rng.uniform(0.1, 0.5) for _ in text.split()], 800)
        with wave.open(str(DATA / f"speech/{number}.wav"), "wb") as file:
            file.setparams((1, 1, 8000, 0, "NONE", ""))
            file.writeframes((128 + 60 * np.sin(pitches.cumsum())).astype(np.uint8).tobytes())
        rows.append((f"{number}.wav", text))
    write_csv("transcripts.csv", ["file_name", "text"], rows)


def tokenizer() -> None:
    """A WordPiece tokenizer that knows the words above, and spells any others."""
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[SYSTEM]", "[USER]", "[ASSISTANT]"]
    phrases = [
        *THINGS,
        *SHAPES,
        *sum(INTENTS.values(), []),
        *REPLIES.values(),
        *QUESTIONS,
        *ANSWERS,
        "hello hi",
    ]
    words = {word.strip("{},.?") for phrase in phrases for word in phrase.split()} - {""}
    letters = string.ascii_lowercase + string.digits
    tokens = (
        special + sorted(words | set(letters + ",.?!'")) + [f"##{letter}" for letter in letters]
    )
    flags = {
        "single_word": False,
        "lstrip": False,
        "rstrip": False,
        "normalized": False,
        "special": True,
    }
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    contents = {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": token, **flags} for number, token in enumerate(special)
        ],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {
            **model,
            "max_input_chars_per_word": 100,
            "vocab": {token: n for n, token in enumerate(tokens)},
        },
    }
    (DATA / "tokenizer").mkdir(exist_ok=True)
    (DATA / "tokenizer/tokenizer.json").write_text(json.dumps(contents) + "\n")
    (DATA / "tokenizer/tokenizer_config.json").write_text(
        json.dumps({"chat_template": TEMPLATE}) + "\n"
    )
    (DATA / "bert").mkdir(exist_ok=True)
    (DATA / "bert/vocab.txt").write_text("\n".join([*tokens[:4], "[MASK]", *tokens[7:]]) + "\n")


if __name__ == "__main__":
    DATA.mkdir(exist_ok=True)
    tables = [clicks, events, texts, corpora, preferences, entities, dialogs]
    for write in [*tables, shapes, masks, captions, speech]:
        write(random.Random(write.__name__))
    tokenizer()
