"""The memory limit as a Python trainer sees it, the limits of planning, and Ctrl-C."""

import re
import signal
import struct
import subprocess
import sys
import zlib

import pytest

CHILD = """
import re, resource, sys, sql_loader
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
def mib(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
before = mib("VmRSS")
try:
    loader = sql_loader.Loader(sys.stdin.read(), memory=sys.argv[1], batch=256)
    outcome = sum(len(next(iter(batch.values()))) for batch in loader)
except sql_loader.Error as error:
    outcome = f"{type(error).__name__}: {error}"
print(mib("VmHWM") - before, outcome)
"""


def within(sql, mib=128, code_mib=0):
    """The number of rows or the error, having checked the peak."""
    command = [sys.executable, "-c", CHILD, f"{mib}MiB"]
    done = subprocess.run(command, input=sql, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-500:]
    peak, outcome = done.stdout.strip().split(" ", 1)
    assert int(peak) <= mib + code_mib
    return int(outcome) if outcome.isdigit() else outcome


def listed(form, count):
    return ", ".join(form.format(n) for n in range(count))


def nested(form, count, innermost="value"):
    return form.format(nested(form, count - 1, innermost)) if count else innermost


def chained(form, count):
    """Views `v1` to `v{count}`, each over the one before."""
    views = (f"CREATE VIEW v{n + 1} AS {form.format(f'v{n}')};" for n in range(count))
    return f"CREATE VIEW v0 AS SELECT value AS x FROM range(10); {''.join(views)}"


OVER = "OVER (ORDER BY value ROWS 300 PRECEDING)"
SHAPES = {
    "a constant list": (f"SELECT [{listed('{}', 5000)}][value % 9 + 1] x FROM range(20000)", 20000),
    "a constant list in a function": (
        "SELECT array_position((SELECT array_agg(value) FROM range(5000)), value % 9) x"
        " FROM range(10000)",
        10000,
    ),
    "lists of a frame": (f"SELECT array_agg(value) {OVER} x FROM range(70000)", 70000),
    "lists of a partition": (
        "SELECT array_length(array_agg(value) OVER ()) x FROM range(6000)",
        6000,
    ),
    "range": ("SELECT array_length(range(value)) x FROM range(8000)", 8000),
    "repeat": ("SELECT length(repeat('ab', value * 2)) x FROM range(10000)", 10000),
    "distinct over 2,000 columns": (
        f"SELECT DISTINCT * FROM (SELECT {listed('value + {0} c{0}', 2000)} FROM range(6000))",
        6000,
    ),
    "1,000 sums": (
        f"SELECT {listed('sum(value + {0}) c{0}', 1000)} FROM range(20000) GROUP BY value % 15000",
        15000,
    ),
    "stacked CASE views": (
        chained("SELECT CASE WHEN x > 5 THEN x WHEN x < 1 THEN -x ELSE x + 1 END x FROM {}", 30)
        + "SELECT x FROM v30 WHERE x >= 0",
        10,
    ),
    "nested coalesce": (f"SELECT {nested('coalesce(nullif({}, 3), 4)', 30)} x FROM range(9)", 9),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_that_multiplies_sizes_runs_in_the_limit(name):
    sql, rows = SHAPES[name]
    # These two fill the pool, and the tests' unoptimised build runs 40 MiB more code than users'.
    fills_pool = name in ("distinct over 2,000 columns", "1,000 sums")
    assert within(sql, code_mib=32 * fills_pool) == rows


@pytest.mark.parametrize(
    "value", ["repeat('x', 1000000000)", "range(100000000)", "array_repeat(value, 100000000)"]
)
def test_one_value_that_is_too_large_is_refused_before_it_is_built(value):
    assert "memory" in within(f"SELECT {value} AS x FROM range(1)")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT array_length(range(value + 12000000)) AS x FROM range(1)",
        "SELECT length(repeat('x', value + 150000000)) AS x FROM range(1)",
        "SELECT array_length(array_agg(value)) AS x FROM range(9000000)",
        "SELECT pad(range(value), 100000) AS x FROM range(256)",
    ],
)
def test_the_limit_that_a_message_names_is_enough(sql):
    named = re.search(r"(\d+)MiB would do", within(sql))
    assert isinstance(within(sql, int(named[1])), int)


def test_ctes_that_double_are_refused_unplanned():
    ctes = (f"c{n + 1} AS (SELECT * FROM c{n} UNION ALL SELECT * FROM c{n})" for n in range(30))
    sql = f"WITH c0 AS (SELECT 1 AS x), {', '.join(ctes)} SELECT * FROM c30"
    assert "CREATE TABLE" in within(sql)


def test_a_png_s_colour_profile_is_not_inflated(tmp_path):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    deflate = zlib.compressobj(1)
    profile = b"".join(deflate.compress(bytes(1 << 20)) for _ in range(300)) + deflate.flush()
    chunks = [
        chunk(b"IHDR", struct.pack(">2I5B", 1, 1, 8, 2, 0, 0, 0)),
        chunk(b"iCCP", b"large\0\0" + profile),
        chunk(b"IDAT", zlib.compress(b"\0\1\2\3")),
        chunk(b"IEND", b""),
    ]
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    sql = f"SELECT decode_image(bytes, 1) AS x FROM read_files('{tmp_path}/a.png')"
    assert within(sql) == 1


ENDLESS = {
    "scan": "SELECT count(*) AS n FROM range(1000000000000) WHERE value % 7 = 9",
    "nested loops": "SELECT count(*) AS n FROM range(900000) a JOIN range(900000) b"
    " ON a.value * b.value % 7 = 9",
    "hot key": "SELECT count(*) AS n FROM range(900000) a JOIN range(900000) b"
    " ON a.value % 1 = b.value % 1 AND a.value + b.value < 0",
    "window": "SELECT approx_distinct(value) OVER (ORDER BY value ROWS 99999 PRECEDING)"
    " FROM range(100000000)",
    "long lists": "SELECT array_max(range(value + 1000000)) AS x FROM range(100000000)",
}


@pytest.mark.parametrize("name", ENDLESS)
def test_ctrl_c_stops_an_operator_that_would_run_for_hours(name):
    script = (
        "import signal, sys, sql_loader\n"
        "signal.signal(signal.SIGALRM, signal.default_int_handler); signal.alarm(2)\n"
        "with sql_loader.Loader(sys.argv[1] + ' ORDER BY random()') as loader: list(loader)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, ENDLESS[name]], capture_output=True, timeout=60
    )
    assert done.returncode == -signal.SIGINT and b"KeyboardInterrupt" in done.stderr
