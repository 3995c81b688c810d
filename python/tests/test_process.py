"""What a loader does to its process: memory, descriptors, signals, forks and exits."""

import gc
import io
import json
import os
import pty
import signal
import subprocess
import sys
import threading
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sql_loader import ClosedError, Loader, LoaderWarning

MIB = 1 << 20
# It never ends, and it keeps no rows.
ENDLESS = "SELECT value AS id FROM range(1000000000000) WHERE value % 7 = 9 ORDER BY random()"


def test_memory_goes_back_with_the_last_tensor():
    loader = Loader("SELECT value AS a, -value AS b FROM range(4096)")
    gc.disable()
    try:
        batches = iter(loader)
        view = next(batches)["b"][5:]
        assert loader.memory()["held"]["current_bytes"] >= 2 * 8 * 1024
        # The buffer is not used again while the view lives.
        assert sum(1 for _ in batches) == 3 and view.tolist() == list(range(-5, -1024, -1))
        del view
        assert loader.memory()["held"]["current_bytes"] == 0
    finally:
        gc.enable()


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A hundred files that decode to 300 MiB."""
    folder = tmp_path_factory.mktemp("wide")
    # Few different values keep the files small, and wide ones keep the snapshot large.
    rng = np.random.default_rng(0)
    values = rng.choice(rng.integers(0, 2**63, 1000), 384 * 1024)
    lengths = np.resize([128, 640], 1024)
    xs = pa.ListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), values)
    for part in range(100):
        rows = pa.table({"id": np.arange(1024) + 1024 * part, "xs": xs})
        pq.write_table(rows, folder / f"{part:03}.parquet")
    return f"SELECT id, ragged(xs) AS xs FROM '{folder}' ORDER BY random()"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_resident_size_is_flat_and_within_the_limit(python, wide):
    script = f"""
        import gc, json, re, numpy, sql_loader
        def size(field):
            status = open("/proc/self/status").read()
            return 1024 * int(re.search(field + r":\\s+(\\d+)", status)[1])
        gc.disable()
        start, code, sizes = size("VmRSS"), size("RssFile"), []
        loader = sql_loader.Loader({wide!r}, memory="256MiB", batch=256)
        for _ in range(20):
            assert sum(len(batch["id"]) for batch in loader) == 102400
            sizes.append(size("VmRSS") - start)
        # The limit sets 44 MiB aside for code, and the tests' unoptimised build runs far more.
        start += max(0, size("RssFile") - code - (44 << 20))
        print(json.dumps([sizes, size("VmHWM") - start, loader.memory()["spilled_bytes"]]))
    """
    sizes, peak, spilled = json.loads(python(script=script))
    print("MiB after each epoch:", [size // MIB for size in sizes], "peak:", peak // MIB)
    assert spilled > 0 and peak < 256 * MIB
    # glibc's arenas gain up to 15 MiB of free space before they level off.
    assert min(sizes[15:]) < max(sizes[:5]) + 16 * MIB


def test_every_batch_can_be_kept_with_64_descriptors(python, wide):
    script = f"""
        import resource, numpy, sql_loader
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        kept = list(sql_loader.Loader({wide!r}, memory="256MiB", batch=64))
        ids = numpy.sort(numpy.concatenate([batch["id"] for batch in kept]))
        print(len(kept), (ids == numpy.arange(102400)).all())
    """
    assert python(script=script) == "1600 True\n"


def test_hoarding_is_warned_of():
    with pytest.warns(LoaderWarning, match="the caller holds"):
        list(Loader("SELECT pad([value], 1024) AS x FROM range(10000)", memory="128MiB"))


def interrupt_soon():
    """From another thread, which can only run if the wait releases the GIL."""
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()


@pytest.mark.parametrize("wait", [len, Loader.prepare, lambda loader: next(iter(loader))])
def test_ctrl_c_interrupts_a_wait_and_stops_the_work(wait):
    with Loader(ENDLESS, epoch=3) as loader:
        for _ in range(2):
            interrupt_soon()
            with pytest.raises(KeyboardInterrupt):
                wait(loader)
            assert loader.state_dict()["epoch"] == 3
        assert "range" in loader.describe()


def test_another_thread_can_close_a_waiting_loader():
    loader = Loader(ENDLESS)
    threading.Timer(0.2, loader.close).start()
    with pytest.raises(ClosedError):
        next(iter(loader))


def test_a_terminal_shows_progress_until_ctrl_c():
    ours, theirs = pty.openpty()
    script = f"import sql_loader; len(sql_loader.Loader({ENDLESS!r}))"
    with subprocess.Popen([sys.executable, "-c", script], stderr=theirs) as child:
        try:
            shown = b""
            while shown.count(b"\rsql_loader: ") < 2:
                shown += os.read(ours, 1000)
        finally:
            child.send_signal(signal.SIGINT)
    os.close(ours)
    os.close(theirs)
    assert child.returncode == -signal.SIGINT


def test_a_log_shows_no_progress_and_a_notebook_does(monkeypatch):
    monkeypatch.setattr("sql_loader._progress._QUIET_SECONDS", 0)

    def shown_on(stream):
        monkeypatch.setattr("sys.stderr", stream)
        loader = Loader(ENDLESS)
        interrupt_soon()
        with pytest.raises(KeyboardInterrupt):
            len(loader)
        return stream.getvalue()

    assert shown_on(io.StringIO()) == ""
    shown = shown_on(type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})())
    assert shown.startswith("\rsql_loader: ") and shown.endswith(" \r")


def test_standard_error_may_be_closed_or_missing(monkeypatch):
    closed = io.StringIO()
    closed.close()
    for stream in (closed, None):
        monkeypatch.setattr("sys.stderr", stream)
        assert len(Loader("SELECT 1 AS x")) == 1


def test_the_interpreter_exits_with_loaders_at_work(python):
    script = f"""
        import threading, numpy, pyarrow, sql_loader
        table = pyarrow.table({{"id": numpy.arange(1000000)}})
        loaders = [sql_loader.Loader("SELECT * FROM t", tables={{"t": table}}) for _ in range(3)]
        del table
        for batch in loaders.pop():
            break
        midway = iter(loaders[0])
        next(midway)
        building = iter(sql_loader.Loader({ENDLESS!r}))
        threading.Thread(target=len, args=[sql_loader.Loader({ENDLESS!r})], daemon=True).start()
        print(batch["id"][-1])
    """
    assert python(script=script) == "1023\n"


@pytest.mark.parametrize(
    ("ending", "settings"),
    [("", {}), ("ORDER BY random()", {}), ("ORDER BY random()", {"shuffle": "streaming"})],
)
def test_forks_in_the_middle_of_a_pass_disturb_neither_side(ending, settings):
    def ids(batches):
        return [id for batch in batches for id in batch["id"].tolist()]

    spec = f"SELECT value AS id FROM range(20000) {ending}"
    expected = ids(Loader(spec, batch=30, threads=3, **settings))
    loader = Loader(spec, batch=30, threads=3, **settings)
    batches, seen = iter(loader), []
    for _ in range(5):
        seen += ids(islice(batches, 37))
        if (child := os.fork()) == 0:
            try:
                with pytest.raises(ClosedError, match="parent process"):
                    next(batches)
                os._exit(ids(loader) != expected)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    assert seen + ids(batches) == expected
    assert (loader.stats()["snapshot_bytes"] > 0) == (bool(ending) and not settings)


def test_a_fork_does_not_run_a_one_pass_query_again():
    pq.write_table(pa.table({"id": np.arange(5000)}), "ids.parquet")
    batches = iter(Loader("SELECT id FROM 'ids.parquet' GROUP BY id ORDER BY id", batch=10))
    next(batches)
    os.remove("ids.parquet")
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    assert [id for batch in batches for id in batch["id"]] == list(range(10, 5000))


def test_numpy_is_the_only_import(python):
    script = """
        import sys
        before = set(sys.modules)
        import sql_loader
        list(sql_loader.Loader("SELECT 1 AS x"))
        added = {name.partition(".")[0] for name in set(sys.modules) - before}
        print(sorted(name for name in added - sys.stdlib_module_names if name[0] != "_"))
    """
    assert python(script=script) == "['numpy', 'sql_loader']\n"
