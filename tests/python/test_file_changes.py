"""A new mode or link is no change to a file, in a run or between runs. A write is."""

import os

import pytest
import sql_loader


def rewrite(path):
    before = path.stat()
    path.write_text(path.read_text().replace("7", "8"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_and_chmod(path):
    before, other = path.stat(), path.with_name("other")
    other.write_text(path.read_text().replace("7", "8"))
    os.utime(other, ns=(before.st_atime_ns, before.st_mtime_ns))
    other.chmod(0o400)
    other.replace(path)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("a\n" + "".join(f"{row}\n" for row in range(10)))
    return path


def streaming(path):
    sql = f"SELECT a FROM '{path}' ORDER BY random()"
    return sql_loader.Loader(sql, shuffle="streaming", batch=4)


def rows(batches):
    return sorted(value for batch in batches for value in batch["a"].tolist())


def resumed(path, state):
    loader = streaming(path)
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize(
    "touch", [lambda path: path.chmod(0o400), lambda path: os.link(path, path.with_name("link"))]
)
def test_a_mode_or_a_link(path, touch):
    loader, other = streaming(path), streaming(path)
    first = next(batches := iter(other))
    state = other.state_dict()
    del batches
    touch(path)
    assert rows(loader) == list(range(10))
    assert rows([first, *resumed(path, state)]) == list(range(10))


@pytest.mark.parametrize("change", [rewrite, replace_and_chmod])
def test_a_write_whose_time_is_set_back(path, change):
    loader = streaming(path)
    state = loader.state_dict()
    change(path)
    with pytest.raises(sql_loader.Error, match="changed"):
        rows(loader)
    with pytest.raises(sql_loader.Error, match="changed"):
        rows(resumed(path, state))
