"""Each guess of the CSV reader: what it reads, what it tells, and the option that settles it."""

import re

import pytest
from reading import assert_same

SURVEY = "id,Days?,,,\n,Mon,Tue,Wed,Thu\n101,Mon,,Wed,\n102,,Tue,,Thu\n"
TOKENS = 'token\ttag\nShe\tO\n"\tO\nhi\tO\n\nOslo\tB-LOC\n"\tO\n'


def read(reader, text, options=""):
    reader.write("t.csv", text)
    return reader.columns(f"read_csv('t.csv'{options and ', '}{options})")


def names_of_warnings(reader):
    return set(re.findall(r" \[([a-z_]+)\]$", reader.messages, re.MULTILINE))


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a,b\n1,2\n\n \n\n", "", {"a": [1], "b": [2]}),
        ("name,city\nAnn,Oslo\n", "", {"name": ["Ann"], "city": ["Oslo"]}),
        ("word,tag\nword,NOUN\n", "", {"word": ["word"], "tag": ["NOUN"]}),
        ("y\ntrue\nfalse\n", "", {"y": [True, False]}),
        ("ham,Go on.\nham,Fine\n", "", {"column_1": ["ham"] * 2, "column_2": ["Go on.", "Fine"]}),
        ("a, b\n1, x\n2, y\n", "", {"a": [1, 2], "b": ["x", "y"]}),
        ("a;b\n6,7;x\n", "", {"a": [6.7], "b": ["x"]}),
        ("a\tb\n6,7\t0,5\n", "", {"a": [6.7], "b": [0.5]}),
        ("my text\ngood; yes\nbad; no\n", "header => true", {"my text": ["good; yes", "bad; no"]}),
        ("tags\na|b\nc|d\n", "header => true", {"tags": ["a|b", "c|d"]}),
        (
            "so good,\nbad,0\n",
            "header => false",
            {"column_1": ["so good", "bad"], "column_2": [None, 0]},
        ),
        ("so good,\nbad,0\n", "names => ['t', 'y']", {"t": ["so good", "bad"], "y": [None, 0]}),
        (
            "so good\nbad,0\nok,1\n",
            "header => false, short_rows => 'null', names => ['t', 'y']",
            {"t": ["so good", "bad", "ok"], "y": [None, 0, 1]},
        ),
        ("gone,1\n2,3\n", "null_values => 'gone'", {"column_1": [None, 2], "column_2": [1, 3]}),
        ("# by me\na,b\n# more\n1,2\n", "comment => '#'", {"a": [1], "b": [2]}),
        ("Sales\n\na,b\n1,2\n", "skip => 2", {"a": [1], "b": [2]}),
        ("y\n1\n\n3\n\n", "empty_rows => 'null'", {"y": [1, None, 3, None]}),
        ("a,b\n,\n\n1,x\n", "empty_rows => 'null'", {"a": [None, None, 1], "b": [None, None, "x"]}),
        (",\n1,2\n", "empty_rows => 'null'", {"column_1": [None, 1], "column_2": [None, 2]}),
        ("a,b\n,\n\n1,x\n", "empty_rows => 'skip'", {"a": [1], "b": ["x"]}),
        ("token\n the\n \nthe\n", "trim => false", {"token": [" the", " ", "the"]}),
        ("token\n the\nthe\n", "trim => true", {"token": ["the", "the"]}),
        ("a\tb\n6,7\tx\n", "decimal => ','", {"a": [6.7], "b": ["x"]}),
        ("a\tb\n6,7\tx\n", "types => {a: 'TEXT'}", {"a": ["6,7"], "b": ["x"]}),
        ("d\n01.02.1970\n", "", {"d": [31]}),
        ("d\n02.01.1970\n", "date_order => 'mdy'", {"d": [31]}),
        ("d\n01.13.1970\n", "", {"d": ["01.13.1970"]}),
        (
            'a::b\n1::x:y\n2::"p::q"\n3::\n',
            "delimiter => '::'",
            {"a": [1, 2, 3], "b": ["x:y", "p::q", None]},
        ),
        ("a ||| b\n1 ||| x | y\n", "delimiter => ' ||| '", {"a": [1], "b": ["x | y"]}),
        (
            "a¦b\n1¦©\n".encode("cp1252"),
            "delimiter => '¦', encoding => 'latin1'",
            {"a": [1], "b": ["©"]},
        ),
        (
            ' a  b \r\n  1\t"x  y"\r\n20 z  ',
            "delimiter => 'whitespace'",
            {"a": [1, 20], "b": ["x  y", "z"]},
        ),
    ],
)
def test_with_evidence_or_an_option_nothing_is_said(reader, text, options, expected):
    assert_same(read(reader, text, options), expected)
    assert names_of_warnings(reader) == set()


@pytest.mark.parametrize(
    ("text", "column", "values", "words"),
    [
        ("Sales for May\n\na,b\n1,2\n", "a", [1], "line 1: skipped 2 lines above the table"),
        ("a,b\n1,2\n\n,\n3,4\n,\n\n", "a", [1, 3], "line 3: skipped 3 lines empty of values"),
        ("y\n1\n2\n\n", "y", [1, 2], "line 4: skipped 1 line empty of values"),
        ("a,b\n1,2\na,b\na,b\n", "a", [1], "line 3: skipped 2 lines where the file repeats"),
        ("a,b\n1,2\n\x1a", "a", [1], "line 3: skipped 1 line with only Ctrl-Z"),
        (TOKENS, "token", ["She", '"', "hi", "Oslo", '"'], "line 3: a quote is a field by itself"),
        ('token\nx\n"\ny\n"\n', "token", ["x", "\ny\n"], "line 3: a quoted field spans lines"),
        ("id,token\n1, the\n2,the\n", "token", ["the", "the"], 'values of "token" are trimmed'),
        ("id,token\n" + "1, a\n" * 30, "token", ["a"] * 30, 'values of "token" are trimmed'),
        ("id\ty\n1\t27\n2\t6,7\n", "y", [27.0, 6.7], 'line 3: "6,7" in column "y" is read as'),
        ("id,y\n1,101 205\n", "y", [101205], "thousands separators, but may be a list"),
        ('x,y\n0.5,"101,205"\n', "y", [101205], "thousands separators, but may be a list"),
        ("Hi.\tHallo.\nRun!\tLauf!\n", "Hi.", ["Run!"], 'as a header, "Hi., Hallo.", but may be'),
        ("Ann,Oslo\nBo,Rome\n", "Ann", ["Bo"], "but may be data"),
        ("red,1999\nblue,640\n", "red", ["blue"], "but may be data"),
        ("0,1\n5,7\n", "column_1", [0, 5], "as data, but may be a header"),
    ],
)
def test_a_guess_with_little_evidence_is_told(reader, text, column, values, words):
    assert read(reader, text)[column] == values
    assert words in reader.messages


@pytest.mark.parametrize("options", ["header => true, ", ""])
def test_a_header_with_few_names_is_no_title(reader, options):
    assert read(reader, SURVEY, options + "skip_under_header => 1")["id"] == [101, 102]


def test_a_title_that_cannot_be_the_header_is_still_skipped(reader):
    for title in ["Sales for May\n", "Sales for May,,\n", "Sales for May,,\n,,\n"]:
        assert read(reader, title + "a,b,c\n1,2,3\n", "header => true")["a"] == [1]


def test_commas_do_not_split_a_tsv_of_one_column(reader):
    reader.write("t.tsv", "text\na,b\nc,d\ne\n")
    assert reader.columns("'t.tsv'") == {"text": ["a,b", "c,d", "e"]}


def test_indented_prose_is_no_table(reader):
    reader.write("t.txt", "\tIt rained.\n\tWe left.\n")
    assert reader.columns("'t.txt'") == {"text": ["\tIt rained.", "\tWe left."]}


@pytest.mark.parametrize(
    "options", ["", ", types => 'INT'", ", types => 'INT', multiline => false"]
)
def test_skipped_lines_add_up_however_a_file_is_cut(reader, options):
    reader.write("t.csv", "a,b\n" + ("1000,2000\n" * 99 + "\n") * 900 + "1,2\n\n\n")
    sql = f"SELECT count(*) AS n FROM read_csv('t.csv'{options})"
    assert reader.columns(sql, "--tuning", "partition_bytes=100000") == {"n": [99 * 900 + 1]}
    assert sum(map(int, re.findall(r"skipped (\d+) line", reader.messages))) == 900


def test_many_files_share_one_warning(reader):
    for number in range(60):
        reader.write(f"t/{number:02}.csv", "a,b\n1,2\n" + ",\n" * (number > 6))
    reader.columns("'t'")
    assert "t/07.csv, line 3: skipped 53 lines" in reader.messages
    assert reader.messages.count("[csv_rows]") == 1


@pytest.mark.parametrize("delimiter", ["::", "<SEP>", "whitespace"])
def test_a_large_file_with_a_long_delimiter(reader, delimiter):
    gap = " \t " if delimiter == "whitespace" else delimiter
    words = [f"w:{'<' * (row % 7)}" + "x" for row in range(60_000)]
    text = f"a{gap}b\n" + "".join(f'"{word}"{gap}{word}\n' for word in words)
    assert read(reader, text, f"delimiter => '{delimiter}'") == {"a": words, "b": words}


@pytest.mark.parametrize(
    ("encoding", "name", "values"),
    [
        ("cp1251", "windows-1251", ["Москва", "Нижний Новгород", "Санкт-Петербург"]),
        ("shift_jis", "Shift_JIS", ["田中さん", "東京都に住んでいます", "こんにちは"]),
        ("cp1252", "windows-1252", ["in £"]),
        ("cp1252", "windows-1252", ["crème", "niño"]),
        ("utf-16-le", "UTF-16LE", ["José"]),
    ],
)
@pytest.mark.parametrize("function", ["read_csv", "read_json", "read_text"])
def test_a_guessed_encoding_is_named(reader, encoding, name, values, function):
    lines = {"read_csv": ["text", *values], "read_json": [f'{{"text":"{it}"}}' for it in values]}
    reader.write("t", "\n".join(lines.get(function, values)).encode(encoding))
    assert reader.columns(f"{function}('t')") == {"text": values}
    assert f"read as {name}" in reader.messages
    assert reader.columns(f"{function}('t', encoding => '{name}')") == {"text": values}
    assert names_of_warnings(reader) == set()


def test_the_encoding_is_found_far_into_a_file(reader):
    cities = ["Oslo"] * 80_000 + ["Москва", "Нижний Новгород", "Санкт-Петербург"]
    for options in ["", "types => 'TEXT'"]:
        found = read(reader, "\n".join(["city", *cities]).encode("cp1251"), options)
        assert found == {"city": cities}


def test_utf_16_that_is_cut_short_is_told(reader):
    read(reader, "name\nAnna".encode("utf-16")[:-1])
    assert "cut short" in reader.messages
