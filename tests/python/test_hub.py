"""Tokenizers by their name on the Hugging Face Hub, against a server on loopback."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import hf_hub_download
from reading import Reader, batches_in
from reference import GPT2, QUERIES, tokenizer_at

OURS = QUERIES / "data/tokenizer"
FILES = {path.name: path.read_bytes() for path in OURS.iterdir()}
IDS = [tokenizer_at(OURS / "tokenizer.json").encode("my card").ids]
OLD, NEW = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.path, self.headers["Authorization"]))
        model, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = hub.branches.get(revision, revision)
        body, headers = hub.commits.get(commit, {}).get(name), {"X-Repo-Commit": commit}
        status = 404 if body is None else 200
        if model != "owner/model" or hub.failures:
            status, headers = hub.failures.pop() if hub.failures else 401, {}
        elif hub.mirror and body:
            status, headers["Location"] = 302, hub.mirror.url + self.path
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body or b"") + hub.lost_bytes}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def start():
    servers = []

    def start():
        servers.append(hub := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        hub.requests, hub.failures, hub.mirror, hub.lost_bytes = [], [], None, 0
        hub.branches, hub.commits = {"main": OLD}, {OLD: dict(FILES)}
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        return hub

    yield start
    for hub in servers:
        hub.shutdown()
        hub.server_close()


@pytest.fixture
def hub(start):
    return start()


@pytest.fixture
def user(program, tmp_path, hub):
    env = {"HOME": str(tmp_path), "HF_HOME": str(tmp_path / "hf"), "HF_ENDPOINT": hub.url + "/"}
    return Reader(program, tmp_path, env)


def ids(user, name="owner/model", call="tokenize('my card', $name)"):
    output = user.run("-c", f"SELECT {call} AS ids", f"--param=name={name}", "--out=-")
    return next(batches_in(output))["ids"].tolist()


def test_a_download_is_kept_where_huggingface_hub_finds_it(user, hub, tmp_path):
    chat = "tokenize_chat([{role: 'assistant', content: 'hi'}], $name)['ids']"
    assert ids(user) == IDS and ids(user, call=chat) == [[6, 48, 3]]
    hub.requests.clear()
    assert ids(user) == IDS and ids(user, call=chat) == [[6, 48, 3]] and not hub.requests
    options = {"cache_dir": tmp_path / "hf/hub", "local_files_only": True}
    with open(hf_hub_download("owner/model", "tokenizer.json", **options), "rb") as file:
        assert file.read() == FILES["tokenizer.json"]


def test_what_huggingface_hub_cached_serves_offline(user, hub, pretrained):
    path = pretrained(GPT2)
    user.env |= {"HF_HUB_CACHE": path[: path.index("models--")], "HF_HUB_OFFLINE": "1"}
    assert ids(user, GPT2) == [tokenizer_at(path).encode("my card").ids]
    assert "HF_HUB_OFFLINE is set" in user.error("SELECT tokenize('a', 'owner/model') AS x")
    assert not hub.requests


def test_a_model_s_files_are_of_one_commit(user, hub):
    ids(user)
    config = json.dumps({"chat_template": "card"}).encode()
    hub.branches["main"], hub.commits[NEW] = NEW, FILES | {"tokenizer_config.json": config}
    chat = "tokenize_chat([{role: 'user', content: 'hi'}], $name, train_on => 'all')['ids']"
    assert ids(user, call=chat) == [[5, 48, 3]]
    assert ids(user, f"hf://owner/model@{NEW}", chat) == [[33]]


def test_a_token_stays_with_the_hub(user, hub, start):
    hub.mirror, hub.failures = start(), [503]
    user.write("hf/token", "hf_dummy\n")
    assert ids(user) == IDS
    assert {token for _, token in hub.requests} == {"Bearer hf_dummy"}
    assert [token for _, token in hub.mirror.requests] == [None]
    user.env["HF_TOKEN"] = "hf_other"
    said = user.error("SELECT tokenize('a', 'owner/private') AS x")
    assert "401" in said and "HF_TOKEN" in said and "hf_other" not in said
    assert hub.requests[-1][1] == "Bearer hf_other"


def test_a_download_that_is_cut_short_is_not_kept(user, hub):
    hub.lost_bytes = 9
    assert "cannot download 'owner/model'" in user.error("SELECT tokenize('a', 'owner/model') AS x")
    hub.lost_bytes = 0
    assert ids(user) == IDS


def test_a_model_with_only_a_vocabulary(user, hub):
    hub.commits[OLD] = {"vocab.txt": (QUERIES / "data/bert/vocab.txt").read_bytes()}
    assert ids(user) == ids(user, QUERIES / "data/bert")


def test_what_cannot_be_a_name_is_not_asked_for(user, hub, tmp_path):
    os.mkdir(tmp_path / "models")
    for name in ["models/typo", "a/b/c", "./gone", "t.json", "a/b@../c", "a b", "hf://../x"]:
        assert name in user.error(f"SELECT tokenize('a', '{name}') AS x")
    assert not hub.requests and not (tmp_path / "hf").exists()
