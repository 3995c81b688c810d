"""Each training job in queries/ against a plain Python version, on our data and on public data."""

import csv
import io
import json
from collections import Counter, defaultdict

import numpy as np
import pyarrow.parquet as pq
import pytest
import reference
from reference import BERT, CHATML, GPT2, QUERIES, joined, padded, tokenizer_at

DATA = QUERIES / "data"
OUR_TOKENIZER = DATA / "tokenizer/tokenizer.json"


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def params(**values):
    return [f"--param={name}={value}" for name, value in values.items()]


@pytest.fixture
def inputs(request):
    """The paths of our own data and tokenizer or, given a model, of public data and the model's."""

    def choose(model, ours, public):
        if model is None:
            return DATA / ours, OUR_TOKENIZER
        data = request.getfixturevalue("shared") / "data" / public
        return data, request.getfixturevalue("pretrained")(model)

    return choose


def test_clicks_are_fitted_on_the_training_split_only(batches):
    rows = read_csv(DATA / "clicks.csv")
    in_train = np.array([reference.hash_fraction(int(row["id"])) < 0.9 for row in rows])
    dense = np.log1p([[max(int(row[f"i{n}"] or 0), 0) for n in range(1, 14)] for row in rows])
    dense = (dense - dense[in_train].mean(0)) / dense[in_train].std(0)
    sparse = []
    for n in range(1, 27):
        values = np.array([row[f"c{n}"] or None for row in rows])
        ids = reference.vocabulary(values[in_train], min_count=2)
        sparse.append([ids.get(value, 2) for value in values])
    sparse, labels = np.transpose(sparse), np.array([int(row["label"]) for row in rows])

    train = ["--save-fitted", "fitted"]
    validation = ["--fitted", "fitted", *params(split="validation")]
    for flags, chosen in [(train, in_train), (validation, ~in_train)]:
        found = joined(batches(QUERIES / "clicks.sql", *flags))
        ours, theirs = np.lexsort(found["sparse"].T), np.lexsort(sparse[chosen].T)
        assert found["dense"].dtype == np.float32
        np.testing.assert_array_equal(found["sparse"][ours], sparse[chosen][theirs])
        np.testing.assert_array_equal(found["label"][ours], labels[chosen][theirs])
        np.testing.assert_allclose(found["dense"][ours], dense[chosen][theirs], atol=1e-6)


@pytest.mark.parametrize("first_user", [0, 2**53 + 1])
def test_next_item(batches, tmp_path, first_user):
    events = [{k: int(v) for k, v in row.items()} for row in read_csv(DATA / "events.csv")]
    lines = [f"{e['id']},{e['user_id'] + first_user},{e['item_id']},{e['ts']}" for e in events]
    (tmp_path / "events.csv").write_text("\n".join(["id,user_id,item_id,ts", *lines[::-1]]))
    histories, embeddings = defaultdict(list), np.load(DATA / "items.npy")
    for event in sorted(events, key=lambda event: (event["ts"], event["id"])):
        histories[event["user_id"] + first_user].append(event["item_id"])
    assert max(map(len, histories.values())) > 51

    flags = params(data=tmp_path / "events.csv") if first_user else []
    found = joined(batches(QUERIES / "next_item.sql", *flags))
    users = found["user_id"].tolist()
    assert sorted(users) == sorted(user for user, items in histories.items() if len(items) > 1)
    for row, user in enumerate(users):
        *before, target = histories[user]
        before = before[-50:]
        gap = 50 - len(before)
        assert found["history"][row].tolist() == [0] * gap + before
        assert found["history__mask"][row].tolist() == [False] * gap + [True] * len(before)
        expected = np.pad(embeddings[before], [(gap, 0), (0, 0)])
        np.testing.assert_array_equal(found["embeddings"][row], expected, strict=True)
        assert found["target"][row] == target
        others = {event["item_id"] for event in events} - set(histories[user])
        assert len(found["negatives"][row]) == 20 and set(found["negatives"][row]) <= others


@pytest.mark.parametrize("model", [None, BERT, GPT2])
def test_text_classification(batches, inputs, model):
    data, path = inputs(model, "intents.csv", "banking77/train.csv")
    rows, tokenizer = read_csv(data), tokenizer_at(path)
    labels = sorted({row["category"] for row in rows})
    expected = [(tokenizer.encode(r["text"]).ids, labels.index(r["category"])) for r in rows]
    # GPT-2's token 0 is "!", which is also the pad value.
    assert model != GPT2 or any(0 in ids for ids, _ in expected)

    found = []
    for batch in batches(QUERIES / "classify_text.sql", *params(data=data, tokenizer=path)):
        ids, mask = batch["input_ids"], batch["attention_mask"]
        assert len(batch) == 3 and not ids[~mask].any() and mask[:, -1].any()
        found += [(ids[at][mask[at]].tolist(), label) for at, label in enumerate(batch["labels"])]
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize("model", [None, BERT, GPT2])
def test_chat_is_packed_with_only_the_assistant_s_labels(batches, inputs, model):
    data, path = inputs(model, "chat.jsonl", "chat-jsonl/v1_sft_demo.jsonl")
    config = json.loads((DATA / "tokenizer/tokenizer_config.json").read_text())
    template = CHATML if model else config["chat_template"]
    tokenizer, expected = tokenizer_at(path), []
    for line in data.read_bytes().splitlines():
        messages = json.loads(line)["messages"]
        for message in messages if model else []:
            message["content"] = "".join(part["value"] for part in message["content"])
        ids, labels = reference.chat(messages, tokenizer, template)
        assert labels[0] == -100 and labels[-1] == ids[-1]
        expected.append((ids[:1024], labels[:1024]))

    flags = params(data=data, tokenizer=path, template="chatml") if model else []
    packed, found = joined(batches(QUERIES / "chat.sql", *flags)), []
    names = ["input_ids", "labels", "position_ids", "segment_ids"]
    for ids, labels, positions, segments in zip(*map(packed.get, names), strict=True):
        assert len(ids) == 1024 and (labels[segments == 0] == -100).all()
        for segment in range(1, segments.max() + 1):
            own = segments == segment
            assert positions[own].tolist() == list(range(own.sum()))
            found.append((ids[own].tolist(), labels[own].tolist()))
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize("model", [None, BERT, GPT2])
def test_visual_dialog(batches, inputs, model):
    file, path = inputs(model, "dialogs.json", "visdial/visdial_1.0_val_crowdsourced.json")
    data, tokenizer = json.loads(file.read_bytes())["data"], tokenizer_at(path)

    def tokens(text):
        return tokenizer.encode(text, add_special_tokens=False).ids

    questions, answers = (list(map(tokens, data[pool])) for pool in ("questions", "answers"))
    found = joined(batches(QUERIES / "visual_dialog.sql", *params(data=file, tokenizer=path)))
    dialogs = sorted(data["dialogs"], key=lambda dialog: dialog["image_id"])
    for row, dialog in zip(np.argsort(found["image_id"]), dialogs, strict=True):
        rounds, history = dialog["dialog"], [tokens(dialog["caption"])]
        for each in rounds[:-1]:
            history.append(history[-1] + questions[each["question"]] + answers[each["answer"]])
        asked = [questions[each["question"]] for each in rounds]
        options = [[answers[option] for option in each["answer_options"]] for each in rounds]
        expected = {
            "image_id": dialog["image_id"],
            "questions": padded(asked, (10, 20)),
            "questions__lengths2": [min(len(ids), 20) for ids in asked],
            "history": padded(history, (10, 400)),
            "history__lengths2": [min(len(ids), 400) for ids in history],
            "options": padded(options, (10, 100, 20)),
            "options__lengths3": [[min(len(ids), 20) for ids in each] for each in options],
            "answer": [each["gt_index"] for each in rounds],
        }
        for name, tensor in expected.items():
            np.testing.assert_array_equal(found[name][row], tensor, err_msg=name)


def test_image_folders_are_within_one_level_of_pillow(batches):
    found = joined(batches(QUERIES / "image_folders.sql"))
    files = sorted((DATA / "shapes").glob("*/*.png"))
    assert found["image"].shape == (len(files), 1, 28, 28)
    for file in files:
        distances = np.abs(found["image"] - reference.pixels(file, 28, 28, "L")).max((1, 2, 3))
        assert distances.min() <= 1, file
        assert found["label"][distances.argmin()] == ["box", "disc", "line"].index(file.parent.name)


def test_mnist_equals_pillow(batches, shared):
    folder = shared / "data/mnist-png/test"
    found = joined(batches(QUERIES / "image_folders.sql", *params(data=folder)))
    expected = Counter(
        (reference.pixels(file, 28, 28, "L").astype(np.uint8).tobytes(), int(file.parent.name))
        for file in folder.glob("*/*.png")
    )
    assert expected.total() == 500
    assert Counter(zip(map(bytes, found["image"]), found["label"], strict=True)) == expected


def test_jpegs_in_parquet_are_close_to_pillow(batches):
    rows = pq.read_table(DATA / "shapes.parquet").to_pylist()
    found = joined(batches(QUERIES / "image_parquet.sql", *params(crop="center", flip="false")))
    for at, row in zip(np.argsort(found["id"]), rows, strict=True):
        distances = np.abs(found["image"][at] - reference.pixels(io.BytesIO(row["image"]), 32, 32))
        assert found["label"][at] == row["label"]
        assert distances.max() <= 6 and distances.mean() <= 0.5, (distances.max(), distances.mean())


def test_segmentation_gives_the_classes_of_the_pixels(batches):
    found = joined(batches(QUERIES / "segmentation.sql"))
    colours = np.array([[255, 255, 255], [200, 30, 30], [30, 30, 200]]) / 127.5 - 1
    pixels = np.array(found["pixel_values"]).transpose(0, 2, 3, 1)
    nearest = np.abs(pixels[..., None, :] - colours).sum(-1).argmin(-1)
    assert (nearest == found["classes"]).mean() > 0.97 and len(np.unique(nearest)) == 3


def test_speech_is_bucketed_by_its_duration(batches):
    found = batches(QUERIES / "speech.sql", "--max-tokens", 2)
    assert sum(len(batch["seconds"]) for batch in found) == 6 and len(found) > 2
    for batch in found:
        assert np.allclose(batch["audio__lengths"], batch["seconds"] * 16000, atol=1)
        assert batch["audio"].size <= 2 * 16000 + 4
