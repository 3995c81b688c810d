"""The caller's functions and streams."""

import pickle
import threading
import traceback

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import sql_loader
from sql_loader import Loader, function, stream

SQL = "SELECT value AS id, f(value) AS y FROM range(1000) ORDER BY random()"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def column(loader, name="y"):
    return [value for batch in loader for value in np.asarray(batch[name]).tolist()]


def pairs(loader):
    return [
        it
        for batch in loader
        for it in zip(batch["id"].tolist(), np.asarray(batch["y"]).tolist(), strict=True)
    ]


def double(x):
    return x.to_numpy() * 2


def noisy(x, rng):
    return x.to_numpy() + rng.random(len(x))


def rows():
    for start in range(0, 1000, 300):
        yield pa.record_batch({"value": np.arange(start, min(start + 300, 1000))})


RESULTS = {
    "numpy": (double, None, lambda n: 2 * n),
    "arrow": (lambda x: pc.multiply(x, 2), None, lambda n: 2 * n),
    "chunked": (lambda x: pa.chunked_array([x[:1], x[1:]]), None, lambda n: n),
    "pandas": (lambda x: x.to_pandas() / 2, None, lambda n: n / 2),
    "matrix": (
        lambda x: x.to_numpy()[:, None, None] * np.ones((1, 2), "i1"),
        None,
        lambda n: [[n, n]],
    ),
    "transposed": (lambda x: np.stack([x, -x.to_numpy()]).T, None, lambda n: [n, -n]),
    "text": (lambda x: [f"é{n}" for n in x.to_pylist()], "string", lambda n: f"é{n}"),
    "lists": (lambda x: [[n, 1] for n in x.to_pylist()], pa.list_(pa.int32()), lambda n: [n, 1]),
    "sliced list": (
        lambda x: pa.array([[-1]] + [[n] for n in x.to_pylist()])[1:],
        None,
        lambda n: [n],
    ),
    "sliced matrix": (
        lambda x: pa.array([[-1]] + [[n] for n in x.to_pylist()], pa.list_(pa.int64(), 1))[1:],
        None,
        lambda n: [n],
    ),
    "narrowed": (lambda x: x.to_numpy() / 2, np.float32, lambda n: n / 2),
}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("name", RESULTS)
def test_what_a_function_may_give(name, late):
    run, returns, expected = RESULTS[name]
    found = pairs(Loader(SQL, batch=64, functions={"f": function(run, returns=returns, late=late)}))
    assert sorted(found) == [(n, expected(n)) for n in range(1000)]


def test_a_sliced_struct_keeps_its_offset():
    def sliced(x):
        inner = pa.array([{"a": n} for n in [-2, -1, *x.to_pylist()]])
        return pa.StructArray.from_arrays([inner[1:]], ["inner"])[1:]

    sql = "SELECT f(value)['inner']['a'] AS y FROM range(5)"
    assert column(Loader(sql, functions={"f": sliced})) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("given", [lambda table: table, lambda table: lambda: table])
def test_a_slice_of_a_table_with_nested_structs(given):
    values = [{"i": {"a": n, "l": [{"b": {"c": -n}}]} if n != 3 else None} for n in range(6)]
    sql = "SELECT coalesce(s.i.a * 10 + s.i.l[1].b.c, -1) AS y FROM t"
    table = pa.table({"s": values}).slice(2, 3)
    assert column(Loader(sql, tables={"t": given(table)})) == [18, -1, 36]


def test_a_function_stands_wherever_sql_takes_one():
    functions = {
        "F": double,
        "sqrt": lambda x, by: pc.add(x, by),
        "both": lambda x: {"a": x, "b": x},
    }
    sql = """WITH v AS (SELECT f(value) % 3 AS k, sum(f(f(value))) AS s
                        FROM range(9) WHERE f(value) > 0 GROUP BY f(value) % 3)
             SELECT sqrt(s, 1) + both(k).b + f(10) AS y
             FROM v JOIN range(9) ON f(value) = 2 * k ORDER BY k"""
    assert column(Loader(sql, functions=functions)) == [57, 82, 71]
    sql = "SELECT label_encode(f(value), name => 'n') AS y FROM range(3) UNION ALL SELECT 7"
    assert column(Loader(sql, functions=functions)) == [0, 1, 2, 7]


def test_list_runs_a_query_once_although_it_asks_for_the_length_too():
    seen = []

    def counted(x):
        seen.append(len(x))
        return x

    functions = {"f": function(counted, returns="int64")}
    assert len(list(Loader("SELECT f(value) AS y FROM range(2000)", functions=functions))) == 2
    assert sum(seen) == 2000


def test_one_that_is_stored_runs_once_and_a_late_one_on_each_batch_with_its_own_draws():
    seen = []

    def counted(x):
        seen.append((len(x), threading.current_thread()))
        return x

    for late, times in [(False, 1), (True, 3)]:
        seen.clear()
        loader = Loader(SQL, functions={"f": function(counted, returns="int64", late=late)})
        assert [len(column(loader)) for _ in range(3)] == [1000] * 3
        assert sum(it[0] for it in seen) == 1000 * times and threading.main_thread() not in dict(
            it[::-1] for it in seen
        )

    sql = "WITH v AS (SELECT value AS id, f(value) AS y FROM range(1000))"
    sql += " SELECT * FROM v ORDER BY random()"
    settings = {"batch": 50, "functions": {"f": function(noisy, late=True)}}
    loader, again = Loader(sql, **settings), Loader(sql, threads=1, cache="cache", **settings)
    first, second = pairs(loader), pairs(loader)
    assert first == pairs(again) and len({y - id for id, y in first + second}) == 2000
    again.seek(7)
    assert pairs(again) == second[350:]


def test_a_cache_needs_a_version():
    with pytest.raises(sql_loader.SettingError, match="version="):
        Loader(SQL, functions={"f": double}, cache="cache")
    with pytest.raises(sql_loader.SettingError, match="version="):
        Loader(
            "SELECT * FROM range(9) WHERE f(value) > 2",
            functions={"f": function(double, late=True)},
            cache="cache",
        )
    for run, version, factor in [(double, 1, 2), (lambda x: x, 1, 2), (lambda x: x, 2, 1)]:
        found = pairs(Loader(SQL, functions={"f": function(run, version=version)}, cache="cache"))
        assert all(y == factor * id for id, y in found)


@pytest.mark.parametrize("late", [False, True])
def test_an_exception_comes_with_its_traceback_and_its_row(late, tmp_path):
    def picky(words):
        return [{"good": 1}[word] for word in words.to_pylist()]

    (tmp_path / "t.csv").write_text("n,word\n" + "1,good\n" * 700 + "1,bad\n" + "1,good\n" * 50)
    functions = {"f": function(picky, returns="int8", late=late)}
    with pytest.raises(sql_loader.DataError, match="row 701 of t.csv.*KeyError: 'bad'") as raised:
        list(
            Loader(
                "SELECT f(word) AS y FROM 't.csv' ORDER BY random()", batch=64, functions=functions
            )
        )
    assert isinstance(raised.value.__cause__, KeyError)
    assert "in picky" in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("run", "returns", "words"),
    [
        (lambda x: x[1:], None, "given 1000 rows, and gave 999"),
        (lambda x: x.to_numpy() / 2, "int64", "gave Float64, and its type is Int64"),
        (lambda x: [0.5] * len(x), "int64", "gave Float64, and its type is Int64"),
        (lambda x: x.cast("string") if len(x) else x, None, "gave Utf8"),
        (double, "int8", "no array of int8"),
        (lambda x: None, "int8", "gave a NoneType"),
        (lambda x: 5, "int8", "gave a int"),
        (lambda x: x.to_pylist(), None, "returns="),
        (lambda x: np.stack([*x.to_numpy()]), None, "raised ValueError"),
    ],
)
def test_a_wrong_result_is_an_error_that_is_not_skipped(run, returns, words):
    with pytest.raises(sql_loader.SpecError, match=words):
        list(
            Loader(SQL, functions={"f": function(run, returns=returns, late=True)}, on_error="skip")
        )


def test_what_is_refused():
    for settings, words in [
        ({"transform": double}, "functions="),
        ({"functions": {"f": 5}}, "callable"),
        ({"functions": {"f": noisy}}, "must be late"),
        ({"functions": {"a b": double}}, "cannot be named"),
        ({"functions": {"f": double, "F": double}}, "two functions"),
        ({"functions": {"ff": double}}, 'did you mean "ff"'),
        ({"functions": {"f": double}, "tables": {"t": rows}, "cache": "c"}, "version="),
    ]:
        with pytest.raises(sql_loader.Error, match=words):
            Loader(SQL, **settings)


def test_functions_that_let_go_of_the_gil_overlap():
    barrier = threading.Barrier(2, timeout=30)

    def meet(x):
        barrier.wait()
        return x

    functions = {"f": function(meet, returns="int64", late=True)}
    assert len(column(Loader(SQL, batch=500, threads=2, functions=functions))) == 1000


def test_pickling_and_workers():
    from sql_loader.torch import Dataset
    from torch.utils.data import DataLoader

    sql = "SELECT value AS id, f(value) AS y FROM t ORDER BY random()"
    settings = {"batch": 64, "tables": {"t": rows}, "functions": {"f": function(noisy, late=True)}}
    loader = Loader(sql, **settings)
    running = iter(loader)
    first, copy = pairs([next(running)]), pickle.loads(pickle.dumps(loader))
    forked = pairs(DataLoader(Dataset(sql, **settings), batch_size=None, num_workers=1))
    assert first + pairs(running) == pairs(copy) == forked


ENDINGS = """
import os, signal, sys, threading, time, sql_loader
def slow(x):
    if len(x):
        started.set()
        time.sleep(0.05)
    return x
started, functions = threading.Event(), {"f": sql_loader.function(slow, late=sys.argv[2] == "late")}
sql = "SELECT f(value) FROM range(20000000) ORDER BY random()"
loader = sql_loader.Loader(sql, batch=9, functions=functions)
batches = iter(loader)
started.wait()
if sys.argv[1] == "close":
    loader.close()
elif sys.argv[1] == "drop":
    del batches, loader
elif sys.argv[1] == "interrupt":
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    try:
        list(batches)
    except KeyboardInterrupt:
        pass
print("ended")
"""


@pytest.mark.parametrize("timing", ["late", "stored"])
@pytest.mark.parametrize("ending", ["exit", "close", "drop", "interrupt"])
def test_a_process_ends_cleanly_while_a_function_runs(python, ending, timing):
    script = ENDINGS.replace("20000000", "20000") if timing == "late" else ENDINGS
    assert python("-c", script, ending, timing).strip() == "ended"


STREAMS = {
    "generator": rows,
    "reader": lambda: pa.RecordBatchReader.from_batches(next(rows()).schema, rows()),
    "table": lambda: pa.Table.from_batches(rows()),
    "frames": lambda: (batch.to_pandas() for batch in rows()),
    "duckdb": lambda: __import__("duckdb").connect().sql("SELECT range AS value FROM range(1000)"),
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_gives_the_batches_of_the_same_rows(name):
    sql = "SELECT a.value AS y FROM t a JOIN t b ON a.value = 2 * b.value ORDER BY y"
    assert column(Loader(sql, tables={"t": STREAMS[name]})) == [*range(0, 1000, 2)]


def test_a_cache_knows_a_stream_by_its_version():
    def count(open, version):
        return column(
            Loader(
                "SELECT count(*) AS y FROM t",
                tables={"t": stream(open, version=version)},
                cache="cache",
            )
        )

    assert [count(rows, 1), count(lambda: next(rows()), 1), count(lambda: next(rows()), 2)] == [
        [1000],
        [1000],
        [300],
    ]


def test_a_stream_that_goes_wrong():
    def failing():
        yield from rows()
        raise OSError("the database went away")

    def run(open, sql="SELECT * FROM t"):
        return list(Loader(sql, tables={"t": open}))

    with pytest.raises(sql_loader.DataError, match='table "t".*went away') as raised:
        run(failing)
    assert isinstance(raised.value.__cause__, OSError)
    once = rows()
    with pytest.raises(sql_loader.DataError, match="fewer rows"):
        run(lambda: once, "SELECT * FROM t UNION ALL SELECT * FROM t")
    other = pa.record_batch({"other": [1]})
    for open, words in [
        (lambda: [*rows(), other], "one schema"),
        (list, "no batch"),
        (lambda: [{"a": 1}], "gave a dict"),
    ]:
        with pytest.raises(sql_loader.Error, match=words):
            run(open)


LARGE = """
import re, numpy as np, pyarrow as pa, sql_loader
def mib(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
def rows():
    for start in range(0, 150_000, 500):
        x = pa.FixedSizeListArray.from_arrays(np.full(500 * 1024, start, "f4"), 1024)
        yield pa.record_batch({"id": np.arange(start, start + 500), "x": x})
list(sql_loader.Loader("SELECT * FROM t ORDER BY random()", tables={"t": lambda: next(rows())}))
before = mib("VmRSS")
loader = sql_loader.Loader("SELECT * FROM t ORDER BY random()", tables={"t": rows}, memory="128MiB")
right = sum(int((it["id"] // 500 * 500 == it["x"][:, 9]).sum()) for it in loader)
print(right, mib("VmHWM") - before)
"""


def test_a_stream_that_is_larger_than_the_limit(python):
    right, peak = map(int, python("-c", LARGE).split())
    assert right == 150_000 and peak <= 128


def test_a_table_may_be_a_path(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.csv").write_text("y\n1\n2\n3\n")
    sql = "SELECT y FROM t UNION ALL SELECT y + 10 FROM u ORDER BY y"
    loader = Loader(sql, batch=1, tables={"t": tmp_path / "data", "u": "data/*.csv"})
    first, state = column([next(iter(loader))]), loader.state_dict()
    (tmp_path / "data/b.csv").write_text("y\n4\n")
    monkeypatch.chdir("data")
    copy = pickle.loads(pickle.dumps(loader))
    with pytest.warns(sql_loader.LoaderWarning, match="newer_files"):
        copy.load_state_dict(state)
    assert first + column(copy) == [1, 2, 3, 11, 12, 13]
