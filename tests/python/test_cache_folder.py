"""A cache folder that machines share without sharing its locks, and files that are moved in it."""

import io
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from proxy import Mock, serve
from reading import Reader

CACHE = ["--cache", "cache"]


def names(reader):
    return sorted(path.name for path in reader.folder.glob("cache/*"))


def test_a_snapshot_copied_over_another_is_not_served(reader):
    queries = [f"SELECT value + {n} AS x FROM range(3)" for n in (0, 7)]
    reader.output(queries[0], *CACHE)
    [first] = names(reader)
    reader.output(queries[1], *CACHE)
    [second] = set(names(reader)) - {first}
    shutil.copy(reader.folder / "cache" / first, reader.folder / "cache" / second)
    assert reader.columns(queries[1], *CACHE) == {"x": [7, 8, 9]}
    assert second in reader.messages and "built under another name" in reader.messages
    assert reader.columns(queries[0], *CACHE) == {"x": [0, 1, 2]}
    assert "warning" not in reader.messages


@pytest.fixture(scope="module")
def weak_mount(tmp_path_factory):
    library = tmp_path_factory.mktemp("library") / "weak_mount.so"
    source = Path(__file__).with_name("weak_mount.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return str(library)


@pytest.fixture(params=["no locks", "nor exclusive renames", "nor hard links"])
def machine(program, tmp_path, weak_mount, request):
    env = {"LD_PRELOAD": weak_mount, "WEAK_MOUNT": str(request.param_index)}
    return Reader(program, tmp_path, env)


@contextmanager
def paused_build(reader):
    """Gives a query whose rows differ in each build, and a function that lets its builder end."""
    sink, is_paused, may_go_on = io.BytesIO(), threading.Event(), threading.Event()
    pq.write_table(pa.table({"x": np.random.default_rng(0).integers(0, 2**62, 50_000)}), sink)

    def answer(request):
        if names(reader) and not is_paused.is_set():
            is_paused.set()
            may_go_on.wait()
        return serve(request, sink.getvalue())

    def finish():
        may_go_on.set()
        output = reader.finish(builder)
        assert builder.returncode == 0, reader.messages
        return output

    with Mock(answer) as server:
        sql = f"SELECT x FROM '{server.url}/t.parquet' WHERE hash_fraction(concat(x, now())) < 0.5"
        with reader.start("-c", sql, "--nulls", "mask", "--out", "-", *CACHE) as builder:
            try:
                assert is_paused.wait(120)
                yield sql, finish
            finally:
                may_go_on.set()
                builder.kill()


def test_two_builders_that_share_no_locks_end_with_one_sound_snapshot(machine):
    with paused_build(machine) as (sql, finish):
        first = machine.output(sql, *CACHE)
        [snapshot] = machine.folder.glob("cache/*.snapshot")
        published = snapshot.read_bytes()
        assert finish() == first
        assert snapshot.read_bytes() == published
        assert machine.output(sql, *CACHE) == first != machine.output(sql)
        assert names(machine) == [snapshot.name]


def test_no_other_run_removes_a_live_build(machine):
    with paused_build(machine) as (sql, finish):
        building = names(machine)
        machine.output("SELECT 1 AS x", *CACHE)
        assert b"kept 1 in use" in machine.run("cache", "clear", "cache")
        assert names(machine) == building
        assert finish() == machine.output(sql, *CACHE)


def test_the_files_of_another_machine_go_only_when_it_has_long_been_silent(reader):
    sql = "SELECT 1 AS x"
    reader.output(sql, *CACHE)
    key = names(reader)[0].removesuffix(".snapshot")
    reader.run("cache", "clear", "cache")
    draft = reader.write(f"cache/{key}.{1:016x}.building-{2:016x}", "")
    part = reader.write(f"cache/{key}.{3:016x}.part", "rows")
    assert reader.columns(sql, *CACHE) == {"x": [1]}
    assert draft.exists() and part.exists()
    os.utime(draft, (0, 0))
    assert reader.columns(sql, *CACHE) == {"x": [1]}
    assert names(reader) == [f"{key}.snapshot"]
