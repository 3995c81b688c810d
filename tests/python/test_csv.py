"""CSV as people and spreadsheets write it."""

import bz2
import gzip
import lzma

import pyarrow as pa
import pytest
from reading import assert_same

CLEAN = """\
id,name,price,day,ok
1,Ann,1234.5,2024-01-25,true
2,José,2.25,2024-02-03,false
3,Bo,10000.75,2024-12-31,true
"""
VALUES = {
    "id": [1, 2, 3],
    "name": ["Ann", "José", "Bo"],
    "price": [1234.5, 2.25, 10000.75],
    "day": [19747, 19756, 20088],
    "ok": [True, False, True],
}
SEMICOLONS = CLEAN.replace(",", ";")


def respelled(text, *pairs):
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


def days(*spellings):
    old = ["2024-01-25", "2024-02-03", "2024-12-31"]
    return respelled(CLEAN, *[it for pair in zip(old, spellings, strict=True) for it in pair])


FORMS = {
    "clean.CSV": CLEAN,
    "no_extension": CLEAN,
    "semicolons.csv": SEMICOLONS,
    "tabs.txt": CLEAN.replace(",", "\t"),
    "bars.csv": CLEAN.replace(",", "|"),
    "mark.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "utf16_unmarked.csv": CLEAN.encode("utf-16-be"),
    "windows.csv": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old_mac.csv": CLEAN.replace("\n", "\r").rstrip(),
    "blank_rows.csv": "\n" + CLEAN.replace("\n2", "\n  \n,,,,\n2") + "\n\n",
    "titles.csv": "Sales, by day,,,\nMarch,,,,\n,,,,\n" + CLEAN,
    "remarks.csv": "# Exported: 2024-01-01\n# Source: a, b\n" + CLEAN,
    "fenced.csv": f"```csv\n{CLEAN}```\n",
    "groups.csv": "who,,what,,\n" + CLEAN,
    "sep.csv": "sep=;\n" + SEMICOLONS,
    "trailing.csv": CLEAN.replace("\n", ",\n"),
    "trailing_in_data.csv": CLEAN.replace("e\n", "e,\n"),
    "spaces.csv": CLEAN.replace(",", " , "),
    "one_padded.csv": CLEAN.replace("Ann", " Ann "),
    "quoted.csv": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    "header_again.csv": CLEAN.replace("\n3", "\nid,name,price,day,ok\n3"),
    "decimal_commas.csv": SEMICOLONS.replace(".", ","),
    "thousands_points.csv": respelled(SEMICOLONS, ".", ",", "1234", "1.234", "10000", "10.000"),
    "thousands_spaces.csv": respelled(
        SEMICOLONS, ".", ",", "1234", "1\u00a0234", "10000", "10 000"
    ),
    "thousands_commas.csv": respelled(CLEAN, "1234.5", '"1,234.5"', "10000.75", '"10,000.75"'),
    "exponents.csv": respelled(CLEAN, "1234.5", "1.2345E+03", "2.25", "225e-2"),
    "day_first.csv": days("25/01/2024", "03/02/2024", "31/12/2024"),
    "month_first.csv": days("1/25/2024", "2/3/2024", "12/31/2024"),
    "points.csv": days("25.01.2024", "3.2.2024", "31.12.2024"),
    "month_names.csv": days("25 Jan 2024", '"February 3, 2024"', "31-DEC-2024"),
    "yes_no.csv": respelled(CLEAN, "true", "Yes", "false", "NO"),
    "members.csv.gz": gzip.compress(CLEAN[:30].encode()) + gzip.compress(CLEAN[30:].encode()),
    "streams.csv.bz2": bz2.compress(CLEAN[:30].encode()) + bz2.compress(CLEAN[30:].encode()),
    "streams.csv.xz": lzma.compress(CLEAN[:30].encode()) + lzma.compress(CLEAN[30:].encode()),
    "windows.csv.xz": lzma.compress(CLEAN.encode("cp1252"), preset=9),
    "frames.csv.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_clean_values(reader, name):
    reader.write(name, FORMS[name])
    assert_same(reader.columns(f"'{name}'"), VALUES)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a,b\nNA,NA\n1,x\nnull,null\n", "", {"a": [None, 1, None], "b": ["NA", "x", "null"]}),
        (
            "a,b\nNA,NA\n-1,x\n",
            "null_values => ['NA', '-1']",
            {"a": [None, None], "b": [None, "x"]},
        ),
        ('a,b\n1,\n2,""\n', "", {"a": [1, 2], "b": [None, ""]}),
        ("a\n1\n#DIV/0!\n", "", {"a": [1, None]}),
        ("zip\n10001\n00501\n", "", {"zip": ["10001", "00501"]}),
        ("hex\n12e34567\n12345e67\na1b2c3d4\n", "", {"hex": ["12e34567", "12345e67", "a1b2c3d4"]}),
        ("a\n1\n18446744073709551615\n", "", {"a": [1, 2**64 - 1]}),
        ("a\n0.5\n9007199254740993\n", "", {"a": ["0.5", "9007199254740993"]}),
        ("sex,ok\nF,T\nF,F\n", "", {"sex": ["F", "F"], "ok": [True, False]}),
        ("1,x\n2,y z\n", "", {"column_1": [1, 2], "column_2": ["x", "y z"]}),
        (
            "1,,\n2,3,4\n5,6,7\n",
            "",
            {"column_1": [1, 2, 5], "column_2": [None, 3, 6], "column_3": [None, 4, 7]},
        ),
        (
            "cat,pet\nowl,wild\n",
            "header => false",
            {"column_1": ["cat", "owl"], "column_2": ["pet", "wild"]},
        ),
        ("cat,pet\nowl,wild\n", "names => ['a', 'b']", {"a": ["cat", "owl"], "b": ["pet", "wild"]}),
        ("x,y\n1,2\n", "names => ['a', 'b']", {"a": [1], "b": [2]}),
        (",0,1\n0,5.5,6\n1,7,8\n", "", {"column_1": [0, 1], "0": [5.5, 7.0], "1": [6, 8]}),
        ("land,1990\nA,5\nB,7\n", "", {"land": ["A", "B"], "1990": [5, 7]}),
        ("a,a,\n1,2,3\n", "", {"a": [1], "a_2": [2], "column_3": [3]}),
        ("Exported,2024-01-31\nBy,me\n\nid,x\n1,2\n", "", {"id": [1], "x": [2]}),
        ('a,b\n1,5" nail\n2,"x\ny"\n', "", {"a": [1, 2], "b": ['5" nail', "x\ny"]}),
        ('a\tb\n1\t"Hi" he said\n2\t"So\n', "", {"a": [1, 2], "b": ['"Hi" he said', '"So']}),
        ('a,b\n1,"x \\"y\\", z"\n', "", {"a": [1], "b": ['x "y", z']}),
        ("a,b\n1,'x,y'\n", "quote => ''''", {"a": [1], "b": ["x,y"]}),
        ("a,b\n1\n2,3\n", "short_rows => 'null'", {"a": [1, 2], "b": [None, 3]}),
        (
            "a,b\nm,kg\n1,2\nTotal,2\n",
            "skip_under_header => 1, comment => 'Total'",
            {"a": [1], "b": [2]},
        ),
        ("x,y\na,b\n1, z \n", "skip => 1, trim => false", {"a": [1], "b": [" z "]}),
        ("a\nx, y\n", "delimiter => ''", {"a": ["x, y"]}),
        ("a;b\n1.234;0,5\n", "", {"a": [1234], "b": [0.5]}),
        ("a;b\n1.234;x\n", "decimal => '.'", {"a": [1.234], "b": ["x"]}),
        ('a,b\n0.5,"1,2"\n', "", {"a": [0.5], "b": ["1,2"]}),
        ("d\n01/02/1970\n", "date_order => 'dmy'", {"d": [31]}),
        ("d\n19700201\n", "date_format => '%Y%m%d'", {"d": [31]}),
        ("t\n1970-01-01T01:00:01.5+01:00\n1970-01-01 00:00:00Z\n", "", {"t": [1_500_000, 0]}),
        ("t\n1970-01-02\n1970-01-01 12:00 AM\n", "", {"t": [86_400_000_000, 0]}),
        ("a,b\n007,1.0\n", "types => {a: 'INT', b: 'TINYINT'}", {"a": [7], "b": [1]}),
        ("a,b\n1,0.25\n", "types => ['TEXT', 'DECIMAL(3, 2)']", {"a": ["1"], "b": [0.25]}),
        ("a\n表\n".encode("shift_jis"), "encoding => 'shift_jis'", {"a": ["表"]}),
    ],
)
def test_values(reader, text, options, expected):
    reader.write("t.csv", text)
    assert_same(reader.columns(f"read_csv('t.csv'{options and ', '}{options})"), expected)


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ('a,b\n1,"x\ny"\n2,3,4\n', "", ["t.csv, line 4", "3 fields", "has 2"]),
        ("a,b\n1,2\n3,4,\n", "", ["line 3", "3 fields"]),
        ("a,b\n1,2,3\n4,5,6\n7,8,9\n", "", ["line 2", "3 fields"]),
        ("a,b,c\n1,2,3\n4,5", "", ["line 3", "short_rows"]),
        ('a,b\n1,2\n3,"cut sho', "", ["line 3", "does not close"]),
        ('a,b\n1,"x"\n2,"y"\n3,"z" w\n', "", ["line 4", "closing quote", "quote => ''"]),
        ("d\n01/01/2024\n01/02/2024\n", "", ["line 3", "01/02/2024", "date_order"]),
        ("d\n1/13/24\n", "", ["line 2", "two digits"]),
        ('a,b\nx,"1,234"\n', "", ["line 2", "1,234", "decimal =>"]),
        ("a;b\nx;1.234\n", "", ["line 2", "1.234", "decimal =>"]),
        ("a\n1\n1.5\n", "types => 'INT'", ["line 3", '"1.5"', "Int32"]),
        ("a\n300\n", "types => 'TINYINT'", ["line 2", '"300"']),
        ("a\n1e39\n", "types => 'FLOAT'", ["line 2", '"1e39"']),
        ("a\n0.125\n", "types => 'DECIMAL(3, 2)'", ["line 2", '"0.125"']),
        ("name\nx\n", "types => {nmae: 'INT'}", ['did you mean "name"']),
        ("a\n1\n", "delimeter => ';'", ['did you mean "delimiter"']),
        (b"a\n\xc3\xa9\n\xe9\n", "", ["line 3", "not UTF-8", "encoding"]),
        (gzip.compress(CLEAN.encode())[:-9], "", ["t.csv is damaged or cut short"]),
        (pa.compress(CLEAN.encode(), "zstd", asbytes=True)[:-3], "", ["t.csv is damaged"]),
        (bz2.compress(CLEAN.encode())[:-9], "", ["t.csv is damaged"]),
        (lzma.compress(CLEAN.encode())[:-9], "", ["t.csv is damaged"]),
        (b"a\nx\x81\n", "encoding => 'shift_jis'", ["t.csv is not valid Shift_JIS"]),
        ("a\n1\n", "delimiter => 'far too long a delimiter'", ["16 bytes"]),
        (b"PK\x03\x04....", "", ["zip"]),
        ("", "", ["t.csv is empty"]),
        pytest.param("," * 200_000 + "x\n", "", ["100000 fields"], id="wide"),
    ],
)
def test_errors(reader, text, options, words):
    reader.write("t.csv", text)
    message = reader.error(f"read_csv('t.csv'{options and ', '}{options})")
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a\n$1.50\n$2\n", 'line 2: "$1.50" makes column "a" text'),
        ("a\n1.5\n(2.5)\n3-\n", 'line 3: "(2.5)" makes column "a" text'),
        ("a\n2024-01-01\n2024-01-02\nsoon\n", 'line 4: "soon" makes column "a" text'),
        ("a,b\nx,1\ny,2\nTotal,3\n", "line 4: the last row looks like a row of totals"),
        ('a\tb\n1\t"x\n2\ty"\n', "line 2: a quoted field spans lines"),
    ],
)
def test_warnings(reader, text, words):
    reader.write("t.csv", text)
    reader.columns("'t.csv'")
    assert words in reader.messages


def test_a_doubt_about_one_column_does_not_stop_the_others(reader):
    reader.write("t.csv", "id,d\n1,01/02/2024\n")
    assert reader.columns("SELECT id FROM 't.csv'") == {"id": [1]}


def test_what_first_appears_after_a_million_rows_is_kept(reader):
    rows = 1_000_000
    reader.write("t.csv", b"a,b,c,d\n" + b"1,2,,x\n" * rows + b"0.5,word,7,\xe9\n")
    sql = "SELECT sum(a) AS a, max(b) AS b, sum(c) AS c, max(d) AS d FROM 't.csv'"
    assert_same(reader.columns(sql), {"a": [rows + 0.5], "b": ["word"], "c": [7], "d": ["é"]})
    assert f't.csv, line {rows + 2}: "word" makes column "b" text' in reader.messages


@pytest.mark.parametrize(
    "options", ["", ", types => 'TEXT'", ", types => 'TEXT', multiline => false"]
)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_large_file_gives_each_row_once(reader, options, end):
    words = [f"w{row}" if row % 9000 else '"w,"' for row in range(40_000)]
    reader.write("t.csv", end.join(["a,b", *(f"{word},some text" for word in words)]))
    found = reader.columns(
        f"SELECT a FROM read_csv('t.csv'{options})", "--tuning", "partition_bytes=30000"
    )
    assert found["a"] == [word.strip('"') for word in words]


def test_describe_shows_what_was_detected(reader):
    reader.write("t.csv", ("Report for May\n\n" + SEMICOLONS.replace(".", ",")).encode("cp1252"))
    description = reader.describe("'t.csv'")
    assert "delimiter ';', quote '\"', header, skip 2, windows-1252" in description
    assert '"price" has decimal commas' in description
