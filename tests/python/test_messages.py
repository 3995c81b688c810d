"""What a mistake is told with: no dump, no inner name, and no line that the data wrote."""

import re

import pytest
import sql_loader

MISTAKES = [
    "SELECT nope FROM 'a.csv'",
    "SELECT n + s AS x FROM 'a.csv'",
    "SELECT s::INT AS x FROM 'a.csv'",
    "SELECT n, count(*) AS c FROM 'a.csv' GROUP BY s",
    "SELECT sum(s) AS x FROM 'a.csv'",
    "SELECT abs([n]) AS x FROM 'a.csv'",
    "SELECT [n] + 1 AS x FROM 'a.csv'",
    "SELECT substr() AS x",
    "SELECT n[1] AS x FROM 'a.csv'",
    "SELECT unnest(n) AS x FROM 'a.csv'",
    "SELECT {a: n}::INT AS x FROM 'a.csv'",
    "SELECT n FROM 'a.csv' WHERE sum(n) > 1",
    "SELECT n FROM 'a.csv' WHERE rank() OVER () > 1",
    "SELECT sum(sum(n)) AS x FROM 'a.csv'",
    "SELECT n FROM 'a.csv' UNION SELECT [n] FROM 'a.csv'",
    "SELECT (SELECT n, s FROM 'a.csv') AS x",
    "SELECT n FROM 'a.csv' JOIN 'a.csv' b USING (nope)",
    "SELECT lag(n, s) OVER () AS x FROM 'a.csv'",
    "SELECT ntile(0) OVER () AS x FROM 'a.csv'",
    "SELECT count(*) OVER (ORDER BY s RANGE 1 PRECEDING) AS x FROM 'a.csv'",
    "SELECT n FROM 'a.csv' LIMIT n",
    "SELECT date_trunc(s, now()) AS x FROM 'a.csv'",
    "SELECT pad(n, 3) AS x FROM 'a.csv' ORDER BY random()",
    "SELECT n / 0 AS x FROM 'a.csv' ORDER BY random()",
    "SELECT CASE WHEN n > 1 THEN [n] ELSE n END AS x FROM 'a.csv'",
    "SELECT n AT TIME ZONE 'UTC' IS JSON AS x FROM 'a.csv'",
]
INNER = (
    r"__(table|subq|common|scalar|left_|right_|unnest|call)|stored\d|[Ii]nternal|\w \{ \w+: |Span\("
)


@pytest.mark.parametrize("sql", MISTAKES)
def test_a_mistake_is_told_in_the_user_s_words(sql, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text('n,s\n1,"x\nerror: \x1b[2J' + "y" * 50_000 + '"\n')
    with pytest.raises(sql_loader.Error) as raised:
        list(sql_loader.Loader(sql))
    said = str(raised.value)
    assert not isinstance(raised.value, sql_loader.InternalError) and not re.search(INNER, said), (
        said
    )
    assert len(said) < 2000 and "\nerror" not in said and "\x1b" not in said


def test_describe_shows_no_inner_name(reader):
    reader.write("a.csv", "n,k\n1,2\n")
    sql = """SELECT pad(range(n + 1), 3) AS x, (n + k) * (n + k) * random() AS y, categorify(k) AS c
             FROM 'a.csv' WHERE n IN (SELECT unnest([k]) FROM 'a.csv') ORDER BY random()"""
    said = reader.run("describe", "-c", sql).decode()
    assert "a.csv" in said and not re.search(INNER, said), said
