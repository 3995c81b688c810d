"""tokenize_chat against transformers' apply_chat_template."""

import datetime
import importlib.util
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import batches_in
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

TRL = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in TRL.glob("*.jinja"))
TAGS = re.compile(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments, content=""):
    function = {"name": "get_weather", "arguments": arguments}
    calls = [{"type": "function", "id": "abcDEF123", "function": function}]
    return say("assistant", content, tool_calls=calls)


def tool(**properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    function = {"name": "get_weather", "description": "It's <météo>", "parameters": parameters}
    return {"type": "function", "function": function}


# What the model must learn starts with "Reply", and what it must not with "Given".
ASK, ANSWER = say("user", "Given: héllo"), say("assistant", "Reply one 😀")
TURNS = [ASK, ANSWER, say("user", " Given two\r\n"), say("assistant", "Reply <b>two</b>")]
RESULT = say("tool", "Given 22 °C", name="get_weather", tool_call_id="abcDEF123")
AWKWARD = {"zone": "Zürich's", "days": 3, "at": 2.0, "eps": 1e-7, "unit": None, "more": {}}
TOOLS = [
    tool(
        zone={"type": "string", "description": "Where", "enum": ["b", "a"]},
        days={"description": "How long", "type": "integer", "default": 3},
        tags={"type": "array", "description": "Which", "items": {"type": "string"}},
    )
]
ROWS = {
    "one turn": {"messages": [ASK, ANSWER]},
    "several turns": {"messages": [say("system", "Given rules"), *TURNS]},
    "no system": {"messages": TURNS},
    "reasoning": {
        "messages": [
            ASK,
            ANSWER | {"reasoning_content": "So"},
            *TURNS[2:3],
            TURNS[3] | {"thinking": "Hm"},
        ]
    },
    "a call": {"messages": [ASK, call({"days": 2.5, "zone": 7})], "tools": TOOLS},
    "words and a call": {
        "messages": [ASK, call({"days": 2.5}, "Reply soon"), RESULT, ANSWER],
        "tools": TOOLS,
    },
    "a result": {
        "messages": [ASK, call(AWKWARD | {"tags": ["x", True, [1]]}), RESULT, *TURNS[1:]],
        "tools": TOOLS,
    },
}


@pytest.fixture(scope="module")
def judge():
    """A tokenizer with a token for each byte, so that equal ids are equal text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokens = {"bos_token": "<s>", "eos_token": "<|endoftext|>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **tokens)


@pytest.fixture
def chat(reader, judge, tmp_path):
    """Runs a template on rows of JSON. Gives each one's text, and its labels as text."""
    judge.save_pretrained(tmp_path / "model")

    def run(template, rows, more="", messages="messages", source="'rows.jsonl'", said=None):
        reader.write("model/chat_template.jinja", template)
        rows = [row if isinstance(row, dict) else {"messages": row} for row in rows]
        reader.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        sql = f"SELECT tokenize_chat({messages}, 'model'{more}) AS c FROM {source}"
        [batch] = batches_in(reader.run("-c", sql, "--out=-"))
        assert said in reader.messages if said else "warning" not in reader.messages
        run.masks = [
            (labels[:n] >= 0).tolist()
            for labels, n in zip(batch["c__labels"], batch["c__ids__lengths"], strict=True)
        ]
        texts = [
            ids[mask] for ids, mask in zip(batch["c__ids"], batch["c__ids__mask"], strict=True)
        ]
        trained = [labels[labels >= 0] for labels in batch["c__labels"]]
        return list(zip(map(judge.decode, texts), map(judge.decode, trained), strict=True))

    return run


def rendered(judge, template, messages, **options):
    return judge.apply_chat_template(messages, chat_template=template, tokenize=False, **options)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_of_trl(chat, judge, monkeypatch, name):
    template, rows, texts = (TRL / f"{name}.jinja").read_bytes().decode(), [], []
    now = datetime.datetime(2025, 6, 3, 14, 30)
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: now))
    for row in ROWS.values():
        if name.startswith(("idefics", "llava", "smolvlm")):
            parts = [
                m | {"content": [{"type": "text", "text": m["content"]}]} for m in row["messages"]
            ]
            row = row | {"messages": parts}
        try:
            texts.append(
                rendered(
                    judge,
                    template,
                    row["messages"],
                    tools=row.get("tools"),
                )
            )
            rows.append({"tools": None} | row)
        except Exception:
            continue
    assert len(rows) >= 2
    found = chat(template, rows, f", tools => tools, now => '{now}'")
    assert [text for text, _ in found] == texts
    has_tags = TAGS.search(re.sub(r"(?s)\{#.*?#\}", "", template))
    for row, (text, trained), mask in zip(rows, found, chat.masks, strict=True):
        if has_tags:
            options = {
                "tools": row["tools"],
                "chat_template": template,
                "return_assistant_tokens_mask": True,
            }
            theirs = judge.apply_chat_template(row["messages"], **options)["assistant_masks"]
            assert mask == theirs, (text, trained)
        else:
            assert trained.count("Reply") == text.count("Reply") and "Given" not in trained
            # Muse's models name whom they answer.
            assert not re.search("(?i)(?<!to=)user|human|system", trained), trained
            assert all(trained.count(value) == text.count(value) for value in ["2.5", "rich"])
            assert not trained.startswith("<|im_start|>")


PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
PROMPT = "{{ '<assistant>' if add_generation_prompt }}"
TAGGED = PLAIN.replace(
    "{{ m.content }}",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}",
)
ABC = [say(role, text) for role, text in zip(["user", "assistant"] * 3, "qArBsC", strict=True)]
DUMP = "{{ messages | tojson }}"


@pytest.mark.parametrize(
    "expression",
    [
        "x | tojson",
        "x | tojson(indent=2, sort_keys=true)",
        "x | tojson(indent=0), x | tojson(indent='\t')",
        "x | tojson(ensure_ascii=true, separators=(',', ':'))",
        "x | tojson(true, 1), x | tojson(indent=none)",
        "x, x | string, 'is ' ~ x, x.list[1:], {'a': x.none, 1: [x.text]}",
        "x.small, x.small ~ '', x.large | string, x.small is float, x.list | join('|')",
        "x.text | trim, x.text.strip(), x.text.find('t'), x.text.rsplit(' ', 1)",
        "x.none is iterable, x.text is sequence, x is sequence, true is number, x.no | length",
        "x.none | default('d', boolean=true), x.no | items | list, x.empty is mapping",
        "tools is none, documents is none, add_generation_prompt, bos_token",
    ],
)
def test_values_print_as_python_s(chat, judge, expression):
    value = {"text": "\x1f é 'it\" \\ \x7f\u200b😀\n ", "small": 1e-5, "large": 1e16, "none": None}
    value |= {"list": [1, 1.0, -0.0, 2**70, float("nan"), -float("inf"), "it's"], "empty": {}}
    template = "{% set x = messages[0].x %}{% for it in [" + expression + "] %}"
    template += "{{ it }}\r\n{% endfor %}\r"
    messages = [ASK | {"x": value}]
    [(text, _)] = chat(template, [messages], ", train_on => 'all'")
    assert text == rendered(judge, template, messages)


CALLS = [[ASK, call(it)] for it in [{"b": 3, "a": None}, {"a": "x7", "b": 2.5}, {}, {"a": {}}]]


@pytest.mark.parametrize(
    ("messages", "source"),
    [
        (
            "messages",
            "'rows.jsonl' WHERE"
            " array_length(tokenize_chat(messages, 'model', train_on => 'all')['ids']) > 0",
        ),
        ("m", "(SELECT messages AS m, n FROM 'rows.jsonl' ORDER BY n LIMIT 9) WHERE n >= 0"),
        ("r.messages", "range(4) JOIN 'rows.jsonl' r ON value = n ORDER BY n"),
        (
            "messages",
            "(SELECT * FROM 'rows.jsonl' WHERE n < 2"
            " UNION ALL SELECT * FROM 'rows.jsonl' WHERE n > 1)",
        ),
        ("messages", "(SELECT DISTINCT ON (n) n, messages FROM 'rows.jsonl') ORDER BY n"),
        (
            "messages",
            "(SELECT *, row_number() OVER (ORDER BY n) AS k, unnest([1]) FROM 'rows.jsonl')"
            " ORDER BY k",
        ),
        ("messages[1:1] || [messages[-1]]", "'rows.jsonl'"),
        ("array_append(array_pop_back(messages), nested.inner.answer)", "'rows.jsonl'"),
        ("CASE WHEN n > 1 THEN coalesce(messages, messages[:9]) ELSE messages END", "'rows.jsonl'"),
        ("messages", "read_json('rows.jsonl', types => {messages: 'TEXT'})"),
        ("messages[:1] || messages[2:]", "read_json('rows.jsonl', types => {messages: 'TEXT[]'})"),
    ],
)
def test_json_stays_as_it_is_written(chat, messages, source):
    rows = [
        {"n": n, "messages": it, "nested": {"inner": {"answer": it[1]}}}
        for n, it in enumerate(CALLS)
    ]
    found = chat(DUMP, rows, ", train_on => 'all'", messages, source)
    assert [json.dumps(json.loads(text)) for text, _ in found] == list(map(json.dumps, CALLS))


def test_a_step_that_retypes_json_is_told(chat):
    rows, source = [[ASK, call({"a": 1})]], "(SELECT DISTINCT messages FROM 'rows.jsonl')"
    assert chat(DUMP, rows, ", train_on => 'all'", source=source, said="may reorder their keys")
    assert chat(PLAIN + PROMPT, [ABC[:2]], source=source) == [
        ("<user>q<end><assistant>A<end>", "A<end>")
    ]


def test_parquet_s_structs_lose_the_fields_of_other_rows(chat, tmp_path):
    rows = [[ASK, call({"a": 1})], [ASK, call({"b": "x"})]]
    pq.write_table(pa.table({"messages": rows}), tmp_path / "rows.parquet")
    found = chat(DUMP, [], ", train_on => 'all'", source="'rows.parquet'")
    assert [json.loads(text) for text, _ in found] == rows


def test_content_in_parts_is_joined_only_where_the_template_needs_text(chat, judge):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    rows = [[say("user", parts), say("assistant", '["c"]')], [ASK, say("assistant", None)]]
    loop = "{% if m.content is string %}{{ m.content }}{% else %}"
    loop += "{% for p in m.content %}({{ p.text or p.type }}){% endfor %}{% endif %}"
    template = PLAIN.replace("{{ m.content }}", loop) + PROMPT
    pictured = [*rows, [say("user", [{"type": "image"}, *parts]), ANSWER]]
    assert [text for text, _ in chat(template, pictured)] == [
        rendered(judge, template, it) for it in pictured
    ]
    for content in ["m.content", "'' + m.content", "m.content if m.content is string"]:
        found = chat(PLAIN.replace("m.content", content) + PROMPT, rows)
        assert found[0] == ('<user>ab<end><assistant>["c"]<end>', '["c"]<end>')
        assert found[1][1] == "<end>"


@pytest.mark.parametrize(
    ("template", "trained"),
    [
        (
            PLAIN + "{{ '<assistant>' if add_generation_prompt else '<eos>' }}",
            "A<end>B<end>C<end><eos>",
        ),
        (PLAIN + "<assistant>", "A<end>B<end>C<end>"),
        (
            PLAIN.replace("<end>", "{{ '<stop>' if loop.last else '<end>' }}") + PROMPT,
            "A<end>B<end>C<stop>",
        ),
        (
            PLAIN.replace("{{ m.c", "{{ '<t>' if loop.last and m.role == 'assistant' }}{{ m.c")
            + PROMPT,
            "A<end>B<end><t>C<end>",
        ),
        (
            "{% for i in range(messages | length) %}"
            "<{{ messages[i].role }}>{{ messages[i].content }}<end>{% endfor %}"
            "{{ '<assistant>' if add_generation_prompt else '<eos>' }}",
            "A<end>B<end>C<end><eos>",
        ),
        (
            PLAIN.replace(
                "<end>", "<end>{{ '<assistant>' if loop.last and add_generation_prompt }}"
            ),
            "A<end>B<end>C<end>",
        ),
        (
            PLAIN.replace("<end>", "{{ '<end>' if add_generation_prompt or not loop.last }}")
            + PROMPT,
            "A<end>B<end>C",
        ),
        (
            PLAIN.replace("<end>", "<end>{{ '[next]' if m.role == 'assistant' and not loop.last }}")
            + PROMPT,
            "A<end>B<end>C<end>",
        ),
        ("{% macro all() %}" + TAGGED + "{% endmacro %}{{ all() }}", "ABC"),
        ("{# {% generation %} #}{{ '{% for x in y %}' }}" + PLAIN + PROMPT, "A<end>B<end>C<end>"),
    ],
)
def test_labels_cover_each_turn_and_nothing_of_the_next(chat, judge, template, trained):
    assert chat(template, [ABC]) == [(rendered(judge, template, ABC), trained)]


@pytest.mark.parametrize(("template", "end"), [(PLAIN, "<end>"), (TAGGED, "")])
def test_last_and_weights_choose_turns(chat, template, end):
    weighed = [m | {"weight": 0 if m["content"] == "B" else 1} for m in ABC]
    rows, template = [weighed, weighed[:4]], template + PROMPT
    assert [it for _, it in chat(template, rows)] == [f"A{end}C{end}", f"A{end}"]
    assert [it for _, it in chat(template, rows, ", train_on => 'last'")] == [f"C{end}", ""]
    text, trained = chat(template, rows, ", train_on => 'all'")[0]
    assert trained == text.replace("<assistant>B<end>", "") != text
    assert chat(template, rows, ", train_on => 'user'")[1][1] == "<user>q<end><user>r<end>"


def test_arguments_tools_and_the_prompt(chat, judge):
    template = "{{ tools | tojson }}{{ mood }}{{ bos_token }}" + PLAIN + PROMPT
    own = [{"mood": {"b": 1, "a": 1.5}, "bos_token": "B"}, {"mood": {"a": 1}}, {}]
    rows = [{"messages": [ASK], "own": it, "text": json.dumps(TOOLS)} for it in own]
    found = chat(template, rows, ", arguments => own, tools => text, generation_prompt => true")
    options = {"tools": TOOLS, "add_generation_prompt": True}
    assert found == [(rendered(judge, template, [ASK], **options, **it), "") for it in own]
    [(text, _)] = chat(template, [ABC], ", arguments => {mood: false}")
    assert text == rendered(judge, template, ABC, mood=False)
    [(text, _)] = chat(template, [ABC], ", tools => [{n: 2}, {f: {x: NULL}, n: 2.0}]")
    assert text == rendered(judge, template, ABC, tools=[{"n": 2}, {"f": {"x": None}, "n": 2.0}])


def test_a_model_s_named_templates_and_older_files(batches, reader, judge, tmp_path):
    judge.save_pretrained(tmp_path)
    named = [
        {"name": name, "template": name + "{{ eos_token }}"} for name in ["tool_use", "default"]
    ]
    reader.write("tokenizer_config.json", json.dumps({"chat_template": named}))
    reader.write("special_tokens_map.json", '{"eos_token": {"content": "<s>"}}')
    sql = """SELECT tokenize_chat([{role: 'user', content: ''}], '.', train_on => 'all',
        tools => tools)['ids'] AS ids FROM (VALUES ('[]'), (NULL)) t(tools)"""
    [found] = batches("-c", sql)
    texts = [
        judge.decode(ids[mask]) for ids, mask in zip(found["ids"], found["ids__mask"], strict=True)
    ]
    assert texts == ["tool_use<s>", "default<s>"]


def test_the_time_is_one_for_a_snapshot(batches, reader, judge, tmp_path):
    judge.save_pretrained(tmp_path)
    reader.write("chat_template.jinja", "{{ strftime_now('%Y-%m-%d %H:%M:%S.%f') }}")
    sql = """SELECT tokenize_chat([{role: 'user', content: value::TEXT}], '.',
        train_on => 'all')['ids'] AS ids FROM range(50)"""
    before = datetime.datetime.now()
    runs = [batches("-c", sql, "--cache=cache")[0]["ids"] for _ in range(2)]
    [time] = {judge.decode(ids) for run in runs for ids in run}
    assert before <= datetime.datetime.fromisoformat(time) <= datetime.datetime.now()


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("bad", "words"), [(say("robot", "x"), "no robots"), (say(None, "x"), "message 2 has no role")]
)
def test_an_error_names_the_file_and_the_row(reader, judge, tmp_path, kind, bad, words):
    judge.save_pretrained(tmp_path / "model")
    check = "{{ raise_exception('no robots') if messages[-1].role == 'robot' }}"
    reader.write("model/chat_template.jinja", check + PLAIN)
    for name in "ab":
        rows = [
            {"n": n, "messages": [ASK, bad if (name, n) == ("b", 276) else ANSWER]}
            for n in range(300)
        ]
        path = reader.write(f"k=1/{name}.{kind}", "".join(json.dumps(row) + "\n" for row in rows))
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=50)
    sql = f"""SELECT tokenize_chat(messages, 'model'), k FROM '*/*.{kind}'
        WHERE n > 260 ORDER BY random()"""
    said = reader.error(sql, "--tuning=partition_bytes=8192")
    assert re.search(rf"row 277 of \S*b\.{kind}", said) and words in said, said


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("'[{\"role\": ', '.'", "cannot be read as JSON"),
        ("'{}', '.'", "messages is not a list"),
        (
            "[{role: 'user', content: [{type: 'image'}]}], '.',"
            " template => '{{ \"\" + messages[0].content }}'",
            "not text",
        ),
        ("'[]', '.', tools => 3", "tools is a list"),
        ("'[]', '.', arguments => [1]", "arguments is not a struct"),
        ("'[]', '.', arguments => {messages: 1}", "cannot set messages"),
        ("'[]', '.', now => 'noon'", "now must be a date"),
    ],
)
def test_wrong_arguments_are_named(reader, judge, tmp_path, arguments, words):
    judge.save_pretrained(tmp_path)
    reader.write("chat_template.jinja", PLAIN)
    assert words in reader.error(f"SELECT tokenize_chat({arguments}) AS c")
