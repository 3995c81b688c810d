"""Packed batches under a real model, what is cut, and the text specs in queries/."""

import csv
import json
from itertools import groupby

import numpy as np
import pytest
import reference
import torch
from reading import batches_in
from reference import GPT2, QUERIES, joined, tokenizer_at
from transformers import BertTokenizer, LlamaConfig, LlamaForCausalLM

DATA = QUERIES / "data"
OURS = DATA / "tokenizer/tokenizer.json"
TEMPLATE = json.loads((DATA / "tokenizer/tokenizer_config.json").read_text())["chat_template"]


def lines(name):
    return [json.loads(line) for line in (DATA / name).read_text().splitlines()]


def quietly(reader, *arguments):
    found = list(batches_in(reader.run(*arguments, "--out=-")))
    assert "warning" not in reader.messages
    return found


def unpadded(batches, mask, *names):
    rows = [(batch, row) for batch in batches for row in range(len(batch[mask]))]
    return sorted(
        [batch[name][row][batch[mask][row]].tolist() for name in names] for batch, row in rows
    )


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_the_loss_on_packed_batches_is_the_loss_on_their_rows(reader, train_on, attention):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=200,
        num_hidden_layers=2,
        initializer_range=0.5,
        attn_implementation=attention,
        **sizes,
    )
    model = LlamaForCausalLM(config).eval().requires_grad_(False)

    def loss(batches):
        batches = [{name: torch.tensor(it) for name, it in batch.items()} for batch in batches]
        counts = [(batch["labels"][:, 1:] != -100).sum().item() for batch in batches]
        return np.average([model(**batch).loss.item() for batch in batches], weights=counts)

    rows = [
        reference.chat(row["messages"], tokenizer_at(OURS), TEMPLATE) for row in lines("chat.jsonl")
    ]
    alone = loss(
        {"input_ids": [ids], "labels": [ids if train_on == "all" else labels]}
        for ids, labels in rows
    )
    spec = (
        (QUERIES / "chat.sql")
        .read_text()
        .replace("$template)", f"$template, train_on => '{train_on}')")
    )
    (reader.folder / "data").symlink_to(DATA)
    packed = quietly(reader, "-c", spec, "--pack=256")
    assert loss(packed) == pytest.approx(alone, rel=1e-6)
    # The test can tell: with a cache, rows see each other.
    assert abs(loss(batch | {"use_cache": True} for batch in packed) - alone) > 1e-3


def test_the_pre_training_spec_gives_whole_documents_in_its_shares(reader):
    tokenizer = tokenizer_at(OURS)

    def documents(source):
        texts = [row["text"] for row in lines(f"{source}.jsonl")]
        return [[*tokenizer.encode(text, add_special_tokens=False).ids, 3] for text in texts]

    sources = {source: documents(source) for source in ["web", "code", "books"]}
    found = quietly(reader, QUERIES / "pretrain.sql", "--epochs=2")
    for step, shares in [(0, [0.7, 0.2, 0.1]), (60, [0.5, 0.3, 0.2]), (99, [0.3, 0.4, 0.3])]:
        place = [f"--epoch={step // 50}", f"--step={step % 50}"]
        trace = reader.run("trace", QUERIES / "pretrain.sql", *place).decode()
        rows, batch = list(csv.DictReader(trace.splitlines())), found[step]
        views = list({row["sequence"]: row["view"] for row in rows}.values())
        assert all(
            abs(views.count(it) - 16 * share) < 1 for it, share in zip(sources, shares, strict=True)
        )
        for sequence, own in groupby(rows, lambda row: int(row["sequence"])):
            for segment, row in enumerate(own, 1):
                mask = batch["segment_ids"][sequence] == segment
                ids = batch["input_ids"][sequence][mask].tolist()
                document = sources[row["view"]][int(row["file_row"])]
                assert any(document[at : at + len(ids)] == ids for at in range(len(document)))
                assert ids[-1] == 3 or mask[-1]
                assert batch["labels"][sequence][mask].tolist() == [-100, *ids[1:]]


def test_bounds_are_as_flash_attention_takes_them(batches, reader):
    sql = "SELECT range(n) AS x FROM (VALUES (2), (1), (9), (1)) t(n)"
    tensors = "--tensors=__cu_seqlens AS q, __cu_seqlens AS k, __max_seqlen"
    [found] = batches("-c", sql, "--pack=4", tensors)
    assert found["q"].tolist() == found["k"].tolist() == [0, 2, 3, 4, 8, 9, 12]
    assert found["__max_seqlen"].tolist() == [4]
    assert {tensor.dtype for tensor in found.values()} == {np.dtype("int32")}
    assert "__cu_seqlens" not in batches("-c", sql, "--pack=4")[0]
    assert "only with pack" in reader.error(sql, tensors)


def test_only_labels_that_repeat_the_input_lose_a_row_s_first(batches):
    sql = """SELECT x[:2] AS ids, pad(x[:2], value => -100) AS same,
        pad(x[2:], value => -100) AS next FROM (VALUES ([1, 2, 3]), ([4, 5, 6])) t(x)"""
    [found] = batches("-c", sql, "--pack=5")
    assert found["same"].tolist() == [[-100, 2, -100, 5, -100]]
    assert found["next"].tolist() == [[2, 3, 5, 6, -100]]


@pytest.mark.parametrize("ending", ["", "ORDER BY random()"])
def test_a_tensor_under_two_names(batches, reader, ending):
    sql = f"SELECT value AS n, range(value) AS x, value::TEXT AS s FROM range(4) {ending}"
    for tensors in ["n, n AS n2, x, x AS x2", "s, s AS s2"]:
        [found] = batches("-c", sql, f"--tensors={tensors}")
        twins = [(name, name[0] + name[2:]) for name in found if name[1:2] == "2"]
        assert len(twins) == 2 and all(
            (found[a] == found[b]).all() and found[a].any() for a, b in twins
        )
    assert "twice" in reader.error(sql, "--tensors=n, n")


def cut(reader, sql, *flags):
    reader.run("-c", sql, "--stats=stats", *flags)
    tokens = json.loads((reader.folder / "stats").read_text())["truncated_tokens"]
    assert f"{tokens:,} tokens cut off" in reader.messages or not tokens
    return tokens


@pytest.mark.parametrize("ending", ["", "ORDER BY random()"])
def test_the_tokens_that_pack_drops_are_told(reader, ending):
    sql = f"""SELECT range(value, value + 100) AS a, range(-value, 100 - value) AS b
        FROM range(10) {ending}"""
    for flags in [[], ["--cache=cache"], ["--cache=cache", "--steps=1", "--batch=1"]]:
        assert cut(reader, sql, "--pack=16", *flags) == 840
        assert reader.messages.count("pack drops") == reader.messages.count("drops 840 tokens") == 1
    assert "came from the cache" in reader.messages
    assert cut(reader, sql, "--pack=100") == 0 and "warning" not in reader.messages


@pytest.mark.parametrize(
    ("columns", "tokens"),
    [
        ("pad(range(5), 3) AS a, pad(range(9), 3, keep => 'last') AS b", 2 + 6),
        ("pad([range(4), range(1), range(7)], [2, 3]) AS a", 1 + 7),
        ("pad({a: range(5), b: range(5)}, 3) AS a", 2),
        ("pad(range(5), 3) AS ids, pad(range(5), 3, value => -100) AS labels", 2),
        (f"tokenize('my card is late ' || value, '{OURS}', max_length => 4)", 3),
    ],
)
def test_the_summary_counts_cut_tokens(reader, columns, tokens):
    sql = f"SELECT {columns} FROM range(3) ORDER BY random()"
    for _ in range(2):
        assert cut(reader, sql, "--batch=2", "--last=pad", "--cache=cache") == 3 * tokens
        assert "warning" not in reader.messages


@pytest.mark.parametrize(
    ("column", "warns"),
    [
        ("pad(tokenize(text, $ours), 4)", True),
        ("pad(t.ids, 4, keep => 'last')", True),
        ("pad(tokenize([text], $ours), [NULL, 4])", True),
        ("pad(tokenize([text, text], $ours), 1)", False),
        ("pad(tokenize(text, $ours), 6)", False),
        ("pad(tokenize(text, $ours, max_length => 4), 4)", False),
        ("pad(tokenize(text, $ours, special => false), 2)", False),
        ("pad(tokenize(text, $gpt2), 2)", False),
    ],
)
def test_a_special_token_that_pad_cuts_is_told(reader, pretrained, column, warns):
    path = pretrained(GPT2) if "gpt2" in column else OURS
    sql = f"""SELECT {column} AS ids FROM (SELECT text, tokenize(text, $ours, details => true) AS t
        FROM (VALUES ('my card is late')) v(text))"""
    reader.run("-c", sql.replace("$ours", f"'{OURS}'").replace("$gpt2", f"'{path}'"))
    assert reader.messages.count("max_length => 4") == reader.messages.count("warning") == warns


def test_dpo(reader):
    found, tokenizer = quietly(reader, QUERIES / "dpo.sql"), tokenizer_at(OURS)
    expected, rows = [], []
    for row in lines("preferences.jsonl"):
        expected.append(
            [
                reference.chat(row["prompt"] + row[side], tokenizer, TEMPLATE)
                for side in ["chosen", "rejected"]
            ]
        )
    for batch in found:
        for at in range(len(batch["chosen_labels"])):
            masks = {side: batch[f"{side}_attention_mask"][at] for side in ["chosen", "rejected"]}
            rows.append(
                [
                    tuple(
                        batch[f"{side}_{name}"][at][mask].tolist()
                        for name in ["input_ids", "labels"]
                    )
                    for side, mask in masks.items()
                ]
            )
    assert sorted(rows) == sorted(expected)


@pytest.mark.parametrize("max_length", [512, 7])
def test_ner(reader, max_length):
    tokenizer, expected = BertTokenizer.from_pretrained(DATA / "bert"), []
    for row in lines("entities.jsonl"):
        encoded = tokenizer(
            row["tokens"], is_split_into_words=True, truncation=True, max_length=max_length
        )
        words = encoded.word_ids()
        firsts = [
            word if word != before else None
            for before, word in zip([None, *words], words, strict=False)
        ]
        expected.append(
            [
                encoded["input_ids"],
                [-100 if word is None else row["ner_tags"][word] for word in firsts],
            ]
        )
    [found] = quietly(reader, QUERIES / "ner.sql", f"--param=max_length={max_length}")
    assert unpadded([found], "attention_mask", "input_ids", "labels") == sorted(expected)
    assert (found["labels"][~found["attention_mask"]] == -100).all()


def test_masked_language_modelling(reader):
    tokenizer = BertTokenizer.from_pretrained(DATA / "bert")
    text = "please send a new card today " * 10
    reader.write("texts.csv", "text\n" + f"{text}\n" * 320)
    flags = [QUERIES / "masked_lm.sql", f"--param=data={reader.folder}/texts.csv"]
    first, again, second = (
        joined(quietly(reader, *flags, *more))
        for more in [["--threads=1"], ["--threads=3"], ["--epoch=1"]]
    )
    assert (first["input_ids"] == again["input_ids"]).all()
    chosen, given = first["labels"] != -100, first["input_ids"]
    assert (np.where(chosen, first["labels"], given) == tokenizer(text)["input_ids"]).all()
    assert not chosen[:, [0, -1]].any() and chosen[:, 1:-1].mean() == pytest.approx(0.15, abs=0.01)
    assert (given[chosen] == tokenizer.mask_token_id).mean() == pytest.approx(0.8, abs=0.03)
    assert (given == first["labels"])[chosen].mean() == pytest.approx(0.1, abs=0.02)
    assert given.max() < len(tokenizer)
    assert (second["labels"] != -100)[chosen].mean() == pytest.approx(0.15, abs=0.03)
    assert len(quietly(reader, QUERIES / "masked_lm.sql")) == 2
