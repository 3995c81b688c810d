"""hf:// against a mock of the Hub's API on loopback, which huggingface_hub can read too."""

import hashlib
import json
from urllib.parse import parse_qs, quote, unquote, urlsplit

import datasets
import pytest
from huggingface_hub import HfApi
from proxy import Mock, proxied_by, serve
from pyarrow.parquet import write_table
from reading import Reader
from test_stores import table, written

TOKEN, PAGE = "hf_dummy_token", 2
OLD, NEW = "a" * 40, "b" * 40
PARTS = {f"data/train {n}#.parquet": written(write_table, table(20_000, n)) for n in range(3)}
OTHERS = {"README.md": b"# x", "data/test.csv": b"id\n7\n", "t.bin": b"\1\0\2\0\3\0"}


class Hub:
    def __init__(self):
        self.commits = {OLD: PARTS | OTHERS, NEW: PARTS | OTHERS | {"data/test.csv": b"id\n8\n"}}
        self.revisions = {"main": OLD, "refs/convert/parquet": NEW, OLD: OLD, NEW: NEW}
        self.signature = 0
        self.api, self.files = Mock(self.answer), Mock(self.answer_elsewhere)

    def answer(self, request):
        url = urlsplit(request.path)
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {}, b""
        match [unquote(level) for level in url.path.split("/")[1:]]:
            case ["api", "datasets", "own", "set", "revision", name] if name in self.revisions:
                return 200, {}, json.dumps({"id": "own/set", "sha": self.revisions[name]})
            case ["api", "datasets", "own", "set", "tree", commit, *folder]:
                return self.tree(url, self.commits[commit], "".join(f"{it}/" for it in folder))
            case ["datasets", "own", "set", "resolve", commit, *path]:
                # Large files lie on another host, and small ones at another path of this.
                host = self.files.url if path[-1].endswith("parquet") else ""
                place = f"{host}/cache/{commit}/{quote('/'.join(path))}?signature={self.signature}"
                return 302 if host else 307, {"Location": place}, b""
            case ["cache", commit, *path]:
                return serve(request, self.commits[commit]["/".join(path)])
        return 404, {}, b""

    def tree(self, url, files, folder):
        query, entries = parse_qs(url.query), {}
        for path, body in [it for it in files.items() if it[0].startswith(folder)]:
            inner, slash, _ = path.removeprefix(folder).partition("/")
            if slash:
                entries[folder + inner] = {"type": "directory", "oid": "0", "size": 0}
            if not slash or query.get("recursive", [""])[0].lower() == "true":
                entries[path] = {
                    "type": "file",
                    "oid": hashlib.sha1(body).hexdigest(),
                    "size": len(body),
                }
        entries, start = (
            [{"path": it, **entries[it]} for it in sorted(entries)],
            int(query.get("cursor", [0])[0]),
        )
        link = f'<{self.api.url}{url.path}?cursor={start + PAGE}&{url.query}>; rel="next"'
        headers = {"Link": link if start + PAGE < len(entries) else None}
        return 200 if entries else 404, headers, json.dumps(entries[start : start + PAGE])

    def answer_elsewhere(self, request):
        url = urlsplit(request.path)
        if url.query != f"signature={self.signature}":
            return 403, {}, b""
        if url.path.startswith("/cache/"):
            return 302, {"Location": request.path.replace("/cache/", "/blobs/")}, b""
        _, _, commit, path = unquote(url.path).split("/", 3)
        return serve(request, self.commits[commit][path], {"ETag": '"no hash of git"'})


@pytest.fixture
def hub():
    hub = Hub()
    with hub.api, hub.files:
        yield hub


@pytest.fixture
def reader(program, tmp_path, hub):
    env = {"HOME": str(tmp_path), "HF_ENDPOINT": hub.api.url, "HF_TOKEN": TOKEN}
    for path, body in PARTS.items():
        Reader(program, tmp_path).write(path, body)
    return Reader(program, tmp_path, env | proxied_by(hub.files))


def test_the_mock_is_one_that_the_hubs_own_client_reads(hub):
    api = HfApi(hub.api.url, token=TOKEN)
    assert api.dataset_info("own/set", revision="main").sha == OLD
    listed = api.list_repo_files("own/set", revision=OLD, repo_type="dataset")
    assert sorted(listed) == sorted(hub.commits[OLD]) and len(hub.api.requests) > 3


def test_pages_redirects_and_a_token_that_stays_with_the_hub(reader, hub):
    sql = "SELECT id, x FROM '{}data/train*.parquet' ORDER BY random()"
    assert reader.output(sql.format("hf://datasets/own/set/")) == reader.output(sql.format(""))
    assert hub.files.requests and not any(
        "Authorization" in it.headers for it in hub.files.requests
    )
    assert any("cursor" in it.path for it in hub.api.requests)
    resolved = [it for it in hub.api.requests if "/resolve/" in it.path]
    assert len(resolved) < len([it for it in hub.files.requests if "/blobs/" in it.path])


def test_revisions_files_and_formats(reader):
    for revision, value in [
        ("", 7),
        (f"@{NEW}", 8),
        ("@refs%2Fconvert%2Fparquet", 8),
        ("@~parquet", 8),
        ("@refs/convert/parquet", 8),
    ]:
        assert reader.columns(f"'hf://datasets/own/set{revision}/data/test.csv'") == {"id": [value]}
    assert reader.columns("read_tokens('hf://datasets/own/set/t.bin', length => 2)") == {
        "tokens": [[1, 2], [3]]
    }
    assert reader.columns("SELECT count(*) AS n FROM read_parquet('hf://datasets/own/set')") == {
        "n": [60_000]
    }


def test_a_run_keeps_its_commit_and_a_cache_its_files(reader, hub):
    answer = hub.answer

    def moving(request):
        found = answer(request)
        hub.revisions["main"] = NEW
        return found

    hub.api.answer = moving
    sql, flags = (
        "SELECT id FROM 'hf://datasets/own/set/data/{}'",
        ["--cache", "cache", "--stats", "stats"],
    )
    assert reader.columns(sql.format("*.csv"), *flags) == {"id": [7]}
    assert reader.columns(sql.format("*.csv"), *flags) == {"id": [8]}
    hub.revisions["main"] = OLD
    for is_hit in [False, True]:
        reader.output(sql.format("*.parquet"), *flags)
        assert json.loads((reader.folder / "stats").read_text())["cache_hit"] == is_hit


def test_a_signature_that_runs_out_is_asked_for_again(reader, hub):
    answer = hub.answer_elsewhere

    def expiring(request):
        found = answer(request)
        hub.signature += found[0] == 206
        return found

    hub.files.answer = expiring
    sql = "SELECT sum(id) AS n FROM 'hf://datasets/own/set/data/train 0#.parquet'"
    assert reader.columns(sql, "--threads", 1) == {"n": [sum(range(20_000))]}
    assert hub.signature > 1


def test_what_cannot_be_read_says_why(reader):
    assert "hf://datasets/owner/name" in reader.error("'hf://own/set/x.csv'")
    assert "hf://datasets/owner/name" in reader.error("'hf://datasets/../set/x.csv'")
    assert "check the name" in reader.error("'hf://datasets/own/other/x.csv'")
    assert "data/test.csv" in reader.error("'hf://datasets/own/set/data/tset.csv'")
    assert "@commit" in reader.error(
        "'hf://datasets/own/set/data/test.csv'", "--as-of", "2026-01-01"
    )
    assert "cannot hold a cache" in reader.error("range(1)", "--cache", "hf://datasets/own/set/x")
    reader.env["HF_TOKEN"] = "hf_another_dummy"
    message = reader.error("'hf://datasets/own/set/data/test.csv'")
    assert "HF_TOKEN" in message and "hf_another" not in message


def test_a_folder_of_save_to_disk_reads_as_its_rows(reader):
    rows = datasets.Dataset.from_dict(
        {"id": range(50), "words": [["a"] * (n % 3) for n in range(50)]}
    )
    datasets.DatasetDict(train=rows.shuffle(seed=1), test=rows.select([3])).save_to_disk(
        reader.folder / "saved", num_shards={"train": 3, "test": 1}
    )
    saved = datasets.load_from_disk(reader.folder / "saved/train")
    saved.map(lambda row: {"id": -1})
    assert list((reader.folder / "saved/train").glob("cache-*.arrow"))
    assert reader.columns("'saved/train'") == saved.to_dict() and "warning" not in reader.messages
    assert "splits: test, train" in reader.error("'saved'")
