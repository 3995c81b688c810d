"""tokenize and tokenize_chat against the tokenizers package and Jinja."""

import itertools
import json
import random
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reference
import tokenizers
from reading import batches_in
from reference import BERT, CHATML, GPT2, QUERIES, tokenizer_at

OURS = QUERIES / "data/tokenizer/tokenizer.json"
T5 = "google-t5/t5-small"
PARTS = [
    *"the card IS late don't 's 12 3456 ... ! ? é e\u0301 \u0301 ΟΔΟΣ 中文 😀 \x00 \x1c".split(" "),
    *["<|endoftext|>", "[SEP]", "[MASK]", "<x>", "a b", "long" * 40],
    *["\n", "\r\n", "\t", "\u00a0", "\u2003", "\u200b", "  ", *" " * 12],
]
ASCII = [*"aZ09'''.-_<[    \t\n\r", *"s S t re RE ve m ll lL d ing <X> [sep]".split()]
LLAMA = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def before_bytes(step, use_regex):
    return {"type": "Sequence", "pretokenizers": [step, BYTES | {"use_regex": use_regex}]}


def split(pattern):
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return before_bytes(step, use_regex=False)


# The first nine go word by word. In the others, a word's ids depend on its neighbours.
VARIANTS = {
    "bert": (BERT, {}),
    "gpt2": (GPT2, {}),
    "roberta": (
        GPT2,
        {
            "pre_tokenizer": BYTES | {"add_prefix_space": True},
            "post_processor": {
                "type": "RobertaProcessing",
                "sep": ["</s>", 2],
                "cls": ["<s>", 1],
                "trim_offsets": True,
                "add_prefix_space": True,
            },
            "added": {"content": "<x>", "lstrip": True, "single_word": True},
        },
    ),
    "llama": (GPT2, {"pre_tokenizer": split(LLAMA), "normalizer": {"type": "NFC"}}),
    "qwen": (GPT2, {"pre_tokenizer": split(LLAMA.replace("{1,3}", ""))}),
    "cased": (BERT, {"normalizer": None}),
    "lowercased token": (None, {"added": {"content": "<x>", "normalized": True}}),
    "digits": (
        GPT2,
        {"pre_tokenizer": before_bytes({"type": "Digits", "individual_digits": True}, True)},
    ),
    "spaces": (None, {"pre_tokenizer": {"type": "WhitespaceSplit"}}),
    "token with a space": (None, {"added": {"content": "a b"}}),
    "token that strips": (GPT2, {"added": {"content": "<x>", "rstrip": True}}),
    "other pattern": (GPT2, {"pre_tokenizer": split(r".{1,5}")}),
    "other normalizer": (
        None,
        {"normalizer": {"type": "Replace", "pattern": {"String": "a b"}, "content": "card"}},
    ),
}


@pytest.fixture
def variant_of(pretrained, tmp_path):
    """Writes a changed tokenizer.json into the working folder, and loads it."""

    def write(model, added=None, **changes):
        contents = json.loads(Path(pretrained(model) if model else OURS).read_bytes()) | changes
        if added:
            flags = dict.fromkeys(
                ["single_word", "lstrip", "rstrip", "normalized", "special"], False
            )
            contents["added_tokens"].append({"id": len(contents["model"]["vocab"])} | flags | added)
        (tmp_path / "tokenizer.json").write_text(json.dumps(contents))
        return tokenizer_at(tmp_path / "tokenizer.json")

    return write


@pytest.mark.parametrize("variant", VARIANTS)
def test_awkward_text_gets_the_package_s_ids(reader, variant_of, tmp_path, variant):
    model, changes = VARIANTS[variant]
    texts = random_texts(variant, [PARTS, ASCII] * 1000)
    check_ids(reader, tmp_path, variant_of(model, **changes), texts)


# A mark, what a normalizer removes or makes a space, and what joins a space into a grapheme.
PIECES = [*PARTS, *" " * 12, *"▁\x01\x7f\ufeff\ufffd\u0600\u0d4e\u200d\u093e´™ﬁ", "</s>", "да"]


def metaspace(scheme, split=True):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def replace(kind, pattern, content):
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


@pytest.mark.parametrize("scheme", [None, "always", "first", "never"])
@pytest.mark.parametrize("joins_spaces", [False, True])
def test_sentencepiece_s_unigram(reader, pretrained, variant_of, tmp_path, scheme, joins_spaces):
    changes = {"pre_tokenizer": metaspace(scheme)} if scheme else {}
    if joins_spaces:
        steps = [json.loads(Path(pretrained(T5)).read_bytes())["normalizer"]]
        steps.append(replace("Regex", " {2,}", " "))
        changes["normalizer"] = {"type": "Sequence", "normalizers": steps}
    check_ids(reader, tmp_path, variant_of(T5, **changes), random_texts(scheme, [PIECES] * 1000))


@pytest.mark.parametrize("scheme", [None, "first", "always"])
@pytest.mark.parametrize("within_words", [True, False])
def test_sentencepiece_s_bpe(reader, tmp_path, scheme, within_words):
    texts = random_texts(scheme, [PIECES] * 1000)
    trained = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", fuse_unk=True))
    marked = [text.replace(" ", "▁") for text in texts]
    if within_words:
        marked = [word for text in marked for word in re.findall("▁*[^▁]*", text)]
    options = {"special_tokens": ["<unk>", "</s>"], "limit_alphabet": 40, "show_progress": False}
    trained.train_from_iterator(marked, tokenizers.trainers.BpeTrainer(vocab_size=600, **options))
    changes = json.loads(trained.to_str())
    changes["pre_tokenizer"] = scheme and metaspace(scheme, split=False)
    if not scheme:
        steps = [{"type": "Prepend", "prepend": "▁"}, replace("String", " ", "▁")]
        changes["normalizer"] = {"type": "Sequence", "normalizers": steps}
    (tmp_path / "tokenizer.json").write_text(json.dumps(changes))
    check_ids(reader, tmp_path, tokenizer_at(tmp_path / "tokenizer.json"), texts)


def random_texts(seed, alphabets):
    rng = random.Random(str(seed))
    return ["".join(rng.choices(parts, k=rng.randrange(30))) for parts in alphabets]


def check_ids(reader, folder, tokenizer, texts):
    pq.write_table(pa.table({"text": texts}), folder / "texts.parquet")
    sql = """SELECT ragged(tokenize(text, '.')) AS framed,
        ragged(tokenize(text, '.', special => false)) AS bare FROM 'texts.parquet'"""
    # The small size makes the table of known words start afresh many times.
    flags = ["--batch=2000", "--threads=3", "--tuning=part_bytes=16384", "--out=-"]
    [found] = batches_in(reader.run("-c", sql, *flags))
    for name, special in [("framed", True), ("bare", False)]:
        offsets = found[f"{name}__offsets"]
        for at, text in enumerate(texts):
            ids = found[f"{name}__values"][offsets[at] : offsets[at + 1]].tolist()
            assert ids == tokenizer.encode(text, add_special_tokens=special).ids, text


@pytest.mark.parametrize("variant", ["gpt2", "llama", "qwen", "digits"])
def test_ascii_is_split_where_the_tokenizer_s_own_pattern_splits_it(batches, reader, variant):
    # This model marks the first character of each piece, so it shows every split.
    characters = [chr(code) for code in [*range(33, 127), *range(256, 289)]]
    vocabulary = {token: n for n, token in enumerate(characters + [f"##{c}" for c in characters])}
    contents = json.loads(OURS.read_bytes()) | {"normalizer": None, "post_processor": None}
    contents["model"] |= {"vocab": vocabulary, "unk_token": "?"}
    contents["pre_tokenizer"] = VARIANTS[variant][1].get("pre_tokenizer", BYTES)
    # An added token with a space leaves the whole text to the tokenizer.
    spaced = contents["added_tokens"][0] | {"id": len(vocabulary), "content": "@ @"}
    reader.write("ours.json", json.dumps(contents | {"added_tokens": []}))
    reader.write("theirs.json", json.dumps(contents | {"added_tokens": [spaced]}))
    rng = random.Random(variant)
    reader.write("texts.json", json.dumps(["".join(rng.choices(ASCII, k=20)) for _ in range(1000)]))
    sql = """SELECT tokenize(value, 'ours.json') AS ours, tokenize(value, 'theirs.json') AS theirs
        FROM 'texts.json'"""
    [found] = batches("-c", sql)
    assert 0.2 < (found["ours"][found["ours__mask"]] >= len(characters)).mean() < 0.8
    assert found["ours"].tolist() == found["theirs"].tolist()


def test_the_file_s_own_truncation_and_padding_are_left_off(batches, variant_of):
    expected = [tokenizer_at(OURS).encode(text).ids for text in ("my card is late", "hi")]
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_token": "[PAD]"}
    variant_of(
        None,
        truncation={"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        padding=padding | {"pad_id": 0, "pad_type_id": 0},
    )
    [found] = batches("-c", "SELECT tokenize(['my card is late', NULL, 'hi'], '.') AS ids")
    assert found["ids__lengths2"].tolist() == [[6, 0, 3]]
    assert found["ids"][found["ids__mask"]].tolist() == sum(expected, [])


def test_another_tokenizer_at_the_same_path_misses_the_cache(batches, variant_of):
    for added in [None, {"content": "zebra"}]:
        tokenizer = variant_of(None, added)
        [found] = batches("-c", "SELECT tokenize('zebra', '.') AS ids", "--cache=cache")
        assert found["ids"].tolist() == [tokenizer.encode("zebra").ids]


def test_a_file_that_is_no_tokenizer_is_named(reader):
    reader.write("config.json", "{}")
    assert "'config.json' cannot be read" in reader.error(
        "SELECT tokenize('a', 'config.json') AS x"
    )


@pytest.mark.parametrize("model", [BERT, GPT2, T5])
@pytest.mark.parametrize("pretokenized", [False, True])
def test_pairs_max_length_and_details(reader, pretrained, tmp_path, model, pretokenized):
    path, rng = pretrained(model), random.Random(model)
    texts = [rng.choices(PARTS, k=rng.randrange(12)) for _ in range(400)]
    texts = texts if pretokenized else list(map("".join, texts))
    firsts, seconds = texts[:200], [None, *texts[201:]]
    pq.write_table(pa.table({"a": firsts, "b": seconds}), tmp_path / "texts.parquet")
    cases = list(itertools.product(["NULL", "b"], ["NULL", 3, 8, 13], [True, False]))
    calls = [
        f"""tokenize(a, $t, {special}, pair => {pair}, max_length => {length}, details => {details},
            pretokenized => {pretokenized}) AS {"ct"[details]}{at}""".replace("pair => NULL,", "")
        for at, (pair, length, special) in enumerate(cases)
        for details in [False, True]
    ]
    sql = f"SELECT {', '.join(calls)} FROM 'texts.parquet'"
    [found] = batches_in(reader.run("-c", sql, f"--param=t={path}", "--out=-"))
    tokenizer = tokenizer_at(path)
    for at, (pair, length, special) in enumerate(cases):
        tokenizer.no_truncation() if length == "NULL" else tokenizer.enable_truncation(length)
        names = [f"c{at}", *(f"t{at}__{it}" for it in ["ids", "type_ids", "word_ids", "offsets"])]
        for row, (a, b) in enumerate(zip(firsts, seconds, strict=True)):
            theirs = tokenizer.encode(a, b if pair == "b" else None, pretokenized, special)
            words = [-1 if word is None else word for word in theirs.word_ids]
            ours = [found[name][row][found[f"{name}__mask"][row]].tolist() for name in names]
            assert ours[:4] == [theirs.ids, theirs.ids, theirs.type_ids, words], (a, b, cases[at])
            assert list(map(tuple, ours[4])) == theirs.offsets, (a, b, cases[at])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("'a', $t, pair => 'b', max_length => 2", "no room for the 3 special tokens"),
        ("'a', $t, max_length => 0", "max_length must be a whole number from 1"),
        ("['a'], $t, pair => 'b'", "one text for each row"),
        ("'a', $t, pair => 1", "it takes text"),
        ("'a', $t, pretokenized => true", "takes a list"),
    ],
)
def test_wrong_arguments_are_named(reader, arguments, words):
    assert words in reader.error(f"SELECT tokenize({arguments}) AS x", f"--param=t={OURS}")


@pytest.mark.parametrize("config", [None, {"do_lower_case": False}, {"strip_accents": False}])
def test_a_folder_with_only_a_vocabulary(batches, reader, pretrained, tmp_path, config):
    from transformers import BertTokenizer

    reader.write("bert/vocab.txt", Path(pretrained(BERT, "vocab.txt")).read_bytes())
    if config:
        reader.write("bert/tokenizer_config.json", json.dumps(config))
        reader.write("bert/added_tokens.json", '{"<x>": 30522}')
    text = " ".join(PARTS)
    reader.write("text.json", json.dumps([text]))
    [found] = batches(
        "-c", "SELECT tokenize(value, 'bert', pair => 'É', details => true) t FROM 'text.json'"
    )
    theirs = BertTokenizer.from_pretrained(tmp_path / "bert")(text, "É")
    assert found["t__ids"].tolist() == [theirs["input_ids"]]
    assert found["t__type_ids"].tolist() == [theirs["token_type_ids"]]


def test_a_vocabulary_that_may_be_misread_is_told(reader):
    reader.write("vocab.txt", "[UNK]\r\n[CLS]\r\n[SEP]\r\na\r\nA\r\n")
    sql = "SELECT tokenize('A a', '.') AS x"
    assert reader.columns(sql) == {"x": [[1, 4, 3, 2]]} and "has capitals" in reader.messages
    reader.write("tokenizer_config.json", '{"tokenizer_class": "EsmTokenizer"}')
    assert "not EsmTokenizer" in reader.error(sql)


CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say héllo"},
    {"role": "assistant", "content": " Héllo, you 😀\n"},
    {"role": "user", "content": "Héllo, you"},
    {"role": "assistant", "content": "Say héllo"},
]
TRIMMING = """{% for m in messages %}
  {% if m['role'] == 'assistant' %}
A: {{ m.content.strip() }}<|endoftext|>
  {% else %}
{{ m.role | upper }}: {{ m.content | trim }}
  {% endif %}
{% endfor %}{{ 'A:' if add_generation_prompt else '' }}"""


@pytest.mark.parametrize("template", [CHATML, TRIMMING], ids=["chatml", "trimming"])
@pytest.mark.parametrize("by_word", [True, False])
def test_labels_cover_the_assistant_s_turns(batches, reader, variant_of, template, by_word):
    tokenizer = variant_of(GPT2, None if by_word else {"content": "two words"})
    reader.write("chat_template.jinja", template)
    reader.write("chat.jsonl", json.dumps({"messages": CONVERSATION}))
    sql = """SELECT tokenize_chat(messages, '.') AS chat,
        tokenize_chat(messages, '.', train_on => 'all') AS every FROM 'chat.jsonl'"""
    [found] = batches("-c", sql)
    ids, labels = reference.chat(CONVERSATION, tokenizer, template)
    assert (found["chat__ids"].tolist(), found["chat__labels"].tolist()) == ([ids], [labels])
    assert found["every__labels"].tolist() == [ids]
    trained = tokenizer.decode([label for label in labels if label >= 0])
    assert trained.count("Héllo, you") == trained.count("Say héllo") == 1


def test_labels_pad_with_minus_100_after_a_slice(batches):
    sql = f"""SELECT pad(chat.labels[2:], 9) AS labels FROM (SELECT tokenize_chat(
        [{{role: 'assistant', content: 'hi'}}], '{OURS}') AS chat)"""
    hi, end = (tokenizer_at(OURS).token_to_id(token) for token in ("hi", "[SEP]"))
    assert batches("-c", sql)[0]["labels"].tolist() == [[hi, end] + [-100] * 7]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ messages[-1].content }}", "rewrites message 1"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for m in messages %}", "the chat template is wrong"),
        ("{{ eos_token }}", "uses eos_token"),
    ],
)
def test_a_template_that_cannot_be_used_is_an_error(reader, template, words):
    messages = "[{role: 'assistant', content: 'yes'}, {role: 'user', content: 'no'}]"
    sql = f"SELECT tokenize_chat({messages}, '{OURS}', template => $template) AS chat"
    assert words in reader.error(sql, f"--param=template={template}")
