"""Sources and caches on moto's S3 server, behind a proxy that fails, and on a web server.

The program gets an environment of its own, with a loopback endpoint and dummy credentials.
"""

import io
import json
import logging
import os
import time
import zlib
from functools import partial
from http.server import SimpleHTTPRequestHandler

import boto3
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import get_canned_acl, s3_backends
from moto.server import ThreadedMotoServer
from proxy import Mock, Proxy, Server
from reading import Reader
from sharding import SQL, TUNING, write_days

SECRET, TOKEN = "dummy-secret-key", "dummy-session-token"
# The pause is longer than any time limit of the client with PAUSE_SECONDS=200.
PAUSE_SECONDS = float(os.environ.get("PAUSE_SECONDS", 2))


@pytest.fixture(scope="module")
def moto():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


class Bucket:
    """Keeps each object as a local file too."""

    def __init__(self, port, folder):
        self.name, self.folder = f"b{zlib.crc32(bytes(folder))}", folder
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": SECRET}
        endpoint = f"http://127.0.0.1:{port}"
        self.client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **keys)
        self.client.create_bucket(Bucket=self.name)
        self.url = f"s3://{self.name}"

    def put(self, key, body):
        # Straight into the server's state, which is many times quicker than a request.
        stored = s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object(self.name, key, body)
        stored.set_acl(get_canned_acl("public-read"))
        if not key.endswith("/"):
            (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / key).write_bytes(body)

    def keys(self, prefix):
        listing = self.client.list_objects_v2(Bucket=self.name, Prefix=prefix)
        return [item["Key"] for item in listing.get("Contents", [])]


@pytest.fixture
def bucket(moto, tmp_path):
    return Bucket(moto, tmp_path)


@pytest.fixture
def proxy(moto):
    proxy = Proxy(moto)
    yield proxy
    proxy.close()


@pytest.fixture
def reader(program, tmp_path, proxy):
    env = {
        "HOME": str(tmp_path),
        "AWS_ENDPOINT_URL": proxy.url,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": TOKEN,
    }
    return Reader(program, tmp_path, env)


def table(rows, seed=0):
    random = np.random.default_rng(seed)
    words = pa.array(random.integers(0, 50, rows)).cast("string")
    return pa.table({"id": np.arange(rows), "x": random.integers(0, 2**62, rows), "word": words})


def written(write, *args, **options):
    sink = io.BytesIO()
    write(*args, sink, **options)
    return sink.getvalue()


def each_fault_once(request, attempt):
    return {1: "503", 2: "cut", 3: "drop"}.get(attempt)


def some_faults(request, attempt):
    choice = zlib.crc32(repr(request[1:]).encode()) % 6
    return {0: "503", 1: "cut", 2: "drop"}.get(choice) if attempt == 1 else None


@pytest.mark.parametrize("key", ["t.parquet", "t.csv"])
def test_faults_change_no_batch(reader, bucket, proxy, key):
    write = (
        partial(pq.write_table, row_group_size=150_000) if "parquet" in key else pa.csv.write_csv
    )
    bucket.put(key, written(write, table(200_000)))

    def choose_fault(request, attempt):
        return (each_fault_once if len(proxy.attempts) < 4 else some_faults)(request, attempt)

    proxy.choose_fault = choose_fault
    sql, flags = "SELECT * FROM '{}' ORDER BY random()", ["--memory", "128MiB"]
    assert reader.output(sql.format(f"{bucket.url}/{key}"), *flags) == reader.output(
        sql.format(key)
    )
    assert all(proxy.faults[fault] for fault in ["503", "cut", "drop"])
    reads = [(span, headers) for method, _, span, headers in proxy.requests if method == "GET"]
    for span, headers in reads:
        first, last = map(int, span.removeprefix("bytes=").split("-"))
        assert last - first < 2**21 and headers["If-Match"]


def test_a_listing_of_over_a_thousand_keys(reader, bucket, proxy):
    for n in range(1100):
        rows = written(pq.write_table, pa.table({"id": [n]}))
        bucket.put(f"t/k={n % 3}/{n}.parquet{'.crc' if n % 10 else ''}", rows)
    for key in ["t/", "t/k=0/", "t/_SUCCESS", "t-other/x.parquet"]:
        bucket.put(key, b"")
    proxy.choose_fault = lambda request, attempt: (
        each_fault_once(request, attempt) if "continuation" in request[1] else None
    )
    assert reader.output(f"'{bucket.url}/t'") == reader.output("'t'")
    assert any("continuation-token" in path for _, path, *_ in proxy.requests)
    glob = "t/k=[12]/10*.parquet"
    assert reader.output(f"'{bucket.url}/{glob}'") == reader.output(f"'{glob}'")


def test_keys_that_are_no_paths_matter_only_if_they_are_read(reader, bucket):
    for number, key in enumerate(["t/a.csv", "t/b &<%2F.csv", "t/x//c.csv", "t/y/../z/d.txt"]):
        bucket.put(key, b"x\n%d\n" % number)
    bucket.put("t/x//README", b"not data")
    assert reader.columns(f"'{bucket.url}/t/*.csv'") == {"x": [0, 1]}
    message = reader.error(f"'{bucket.url}/t/**/*.csv'")
    assert f"cannot use {bucket.url}/t/x//c.csv" in message and "plain key" in message


def test_the_marker_of_an_empty_folder_is_no_file(reader, bucket):
    bucket.put("t/a.parquet", written(pq.write_table, pa.table({"x": [1]})))
    bucket.put("t/b.parquet/", b"")
    bucket.put("t/empty/", b"")
    for path in ["t", "t/*.parquet"]:
        assert reader.columns(f"'{bucket.url}/{path}'") == {"x": [1]}
        assert "warning" not in reader.messages
    paths = reader.columns(f"SELECT path FROM read_files('{bucket.url}/t')")
    assert paths == {"path": [f"{bucket.url}/t/a.parquet"]}


@pytest.mark.parametrize(
    ("tokens", "problem"),
    [("aaaaaaaa", "repeats a page"), ("abababab", "repeats a page"), ("", "is cut short")],
)
def test_a_listing_that_cannot_be_finished_is_an_error(reader, tokens, problem):
    pages = iter([f"<NextContinuationToken>{it}</NextContinuationToken>" for it in tokens] or [""])

    def answer(request):
        if (token := next(pages, None)) is None:
            return 403, {}, ""
        return (
            200,
            {},
            f"<ListBucketResult><IsTruncated>true</IsTruncated>{token}</ListBucketResult>",
        )

    with Mock(answer) as server:
        reader.env["AWS_ENDPOINT_URL"] = server.url
        assert f"cannot list s3://bucket/t/: the server's listing {problem}" in reader.error(
            "'s3://bucket/t/'"
        )


def begun(reader, proxy, url):
    """A run that has given its first bytes, and has more to read once its output is taken."""
    flags = ["--nulls", "mask", "--memory", "128MiB", "--threads", "1", "--out", "-"]
    child = reader.start("-c", f"SELECT * FROM '{url}'", *flags)
    first = os.read(child.stdout.fileno(), 8)
    asked = None
    while asked != len(proxy.requests):
        asked = len(proxy.requests)
        time.sleep(0.5)
    return child, first, asked


def padded(seed):
    """Small to store and long to read, and over the size that is fetched in one request."""
    ids = pa.table({"id": np.arange(10_000_000) // 100 + seed})
    return written(pq.write_table, ids, row_group_size=500_000)


def test_a_pause_by_the_consumer_changes_no_batch(reader, bucket, proxy):
    bucket.put("t.parquet", padded(0))
    child, first, asked = begun(reader, proxy, f"{bucket.url}/t.parquet")
    time.sleep(PAUSE_SECONDS)
    proxy.choose_fault = some_faults
    output = first + reader.finish(child)
    assert child.returncode == 0, reader.messages
    assert len(proxy.requests) > asked
    assert zlib.crc32(output) == zlib.crc32(reader.output("'t.parquet'"))


def test_an_object_that_is_overwritten_is_an_error(reader, bucket, proxy):
    bucket.put("t.parquet", padded(0))
    child, *_ = begun(reader, proxy, f"{bucket.url}/t.parquet")
    bucket.put("t.parquet", padded(1))
    reader.finish(child)
    assert child.returncode == 1
    assert f"{bucket.url}/t.parquet was changed" in reader.messages


def test_profiles_and_anonymous_access(reader, bucket, proxy):
    bucket.put("a b%20é.csv", b"x\n1\n")
    url = f"{bucket.url}/a b%20é.csv"
    reader.write(
        ".aws/credentials", "[lab]\naws_access_key_id=dummy-lab\naws_secret_access_key=dummy\n"
    )
    for option, signer in [
        ("profile => 'lab'", "Credential=dummy-lab/"),
        ("anonymous => true", None),
    ]:
        proxy.requests.clear()
        assert reader.columns(f"read_csv('{url}', {option})") == {"x": [1]}
        signatures = [headers["Authorization"] for *_, headers in proxy.requests]
        assert all(signer in it if signer else it is None for it in signatures)


def test_instance_metadata_is_asked_only_when_the_user_opts_in(reader, bucket, proxy):
    asked = []

    class Metadata(SimpleHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            keys = {"AccessKeyId": "dummy-role", "SecretAccessKey": SECRET, "Token": TOKEN}
            keys["Expiration"] = "2999-01-01T00:00:00Z"
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(keys).encode() if self.path.endswith("/lab") else b"lab")

        do_PUT = do_GET

    bucket.put("t.csv", b"x\n1\n")
    server = Server(Metadata)
    try:
        reader.env = {name: reader.env[name] for name in ("HOME", "AWS_ENDPOINT_URL")}
        reader.env["AWS_METADATA_ENDPOINT"] = server.url
        assert "set AWS_ACCESS_KEY_ID" in reader.error(f"'{bucket.url}/t.csv'")
        assert asked == proxy.requests == []
        reader.env["SQL_LOADER_INSTANCE_METADATA"] = "1"
        assert reader.columns(f"'{bucket.url}/t.csv'") == {"x": [1]}
    finally:
        server.close()
    assert all("=dummy-role/" in headers["Authorization"] for *_, headers in proxy.requests)


def test_what_is_missing_is_named(reader, bucket):
    bucket.put("data/train.csv", b"x\n1\n")
    assert f'did you mean "{bucket.url}/data/train.csv"' in reader.error(
        f"'{bucket.url}/data/trian.csv'"
    )
    assert "NoSuchBucket" in reader.error("'s3://no-such-bucket/t/'")
    bucket.put("data/_delta_log/0.json", b"{}")
    assert reader.columns(f"'{bucket.url}/data/t*.csv'") == {"x": [1]}
    assert "Delta" in reader.messages


def test_the_client_for_google_cloud_storage(reader, bucket, proxy):
    """Its XML protocol for listing and reading is S3's."""
    bucket.put("t/a.parquet", written(pq.write_table, table(50_000)))
    account = dict.fromkeys(["private_key", "private_key_id", "client_email"], "dummy")
    reader.env["GOOGLE_SERVICE_ACCOUNT_KEY"] = json.dumps(account | {"disable_oauth": True})
    reader.env["STORAGE_EMULATOR_HOST"] = proxy.url
    url = f"read_parquet('gs://{bucket.name}/t/', anonymous => true)"
    assert reader.output(url) == reader.output("'t'")


def test_a_signed_url_is_read_in_ranges_and_never_shown(reader, bucket, proxy):
    bucket.put("t.parquet", written(pq.write_table, table(50_000)))
    url = f"{proxy.url}/{bucket.name}/t.parquet?X-Amz-Signature=hush-hush".replace(
        "//", "//me:hush-hush@"
    )
    kept = ["--cache", "kept/cache", "--save-state", "kept/state", "--stats", "kept/stats"]
    reader.write("kept/note", "")
    assert reader.output(f"'{url}'", *kept) == reader.output("'t.parquet'")
    assert all(span and "hush-hush" in path for _, path, span, _ in proxy.requests)
    shown = [
        reader.describe(f"'{url}'"),
        reader.error(f"'{url.replace('t.parquet', 'u.parquet')}'"),
    ]
    shown += [
        reader.error(f"SELECT nothing FROM '{url}'"),
        reader.error(f"SELECT 1 FROM '{url}' x '{url}'"),
    ]
    shown += [
        path.read_text("latin1") for path in reader.folder.glob("kept/**/*") if path.is_file()
    ]
    assert "404" in shown[1]
    assert [text for text in shown if "hush" in text] == []


def test_a_web_server_without_ranges(reader):
    reader.write("www/t.parquet", written(pq.write_table, table(50_000)))
    server = Server(partial(SimpleHTTPRequestHandler, directory=reader.folder / "www"))
    try:
        assert reader.output(f"'{server.url}/t.parquet'") == reader.output("'www/t.parquet'")
    finally:
        server.close()


def test_a_reply_that_repeats_the_credentials_is_not_shown(reader):
    class Refuser(SimpleHTTPRequestHandler):
        def do_GET(self):
            self.send_error(403, explain=str(self.headers))

    server = Server(Refuser)
    try:
        reader.env["AWS_ENDPOINT_URL"] = server.url
        message = reader.error("'s3://bucket/t/'")
    finally:
        server.close()
    assert "403" in message and "credentials" in message and TOKEN not in message


def test_ranks_share_one_snapshot_in_a_store(reader, bucket, proxy):
    proxy.choose_fault = some_faults
    cache = f"{bucket.url}/cache"
    sql = "SELECT value AS id, value * 2 AS x FROM range(700000) ORDER BY random()"
    flags = [["--world", "2", "--rank", rank] for rank in "01"]
    ranks = [
        reader.start("-c", sql, "--nulls", "mask", "--out", "-", "--cache", cache, *it)
        for it in flags
    ]
    assert [reader.finish(rank) for rank in ranks] == [reader.output(sql, *it) for it in flags]
    data, pointer = bucket.keys("cache/")
    assert len({path for method, path, *_ in proxy.requests if "uploads" in path}) == 1
    assert "700,000" in reader.run("cache", "list", cache).decode()

    bucket.put(data, b"damaged")
    assert reader.output(sql, "--cache", cache) == reader.run(
        "-c", sql, "--nulls", "mask", "--out", "-"
    )
    assert data not in bucket.keys("cache/") and pointer in bucket.keys("cache/")
    bucket.put("cache/mine.txt", b"not the loader's")
    reader.run("cache", "clear", cache)
    assert bucket.keys("cache/") == ["cache/mine.txt"]


def refusal(status, code, message=""):
    document = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return status, f'<?xml version="1.0" encoding="UTF-8"?>\n \n{document}'.encode()


@pytest.mark.parametrize(
    ("method", "target", "fault"),
    [
        ("POST", "uploadId=", refusal(200, "InternalError")),
        ("PUT", "partNumber=", refusal(400, "RequestTimeout")),
        ("PUT", ".snapshot", refusal(409, "ConditionalRequestConflict")),
    ],
    ids=["InternalError", "RequestTimeout", "ConditionalRequestConflict"],
)
def test_a_write_that_s3_asks_for_again_is_made_again(reader, bucket, proxy, method, target, fault):
    proxy.choose_fault = lambda request, attempt: (
        fault if request[0] == method and target in request[1] and attempt == 1 else None
    )
    sql = "SELECT value AS id, value * 2 AS x FROM range(600000)"
    reader.run("prepare", "-c", sql, "--cache", f"{bucket.url}/cache")
    assert proxy.faults[fault]
    assert reader.output(sql, "--cache", f"{bucket.url}/cache") == reader.output(sql)
    assert len({path for _, path, *_ in proxy.requests if "uploads" in path}) == 1
    assert "warning" not in reader.messages


def test_the_words_of_a_refusal_cause_no_retry(reader, proxy):
    fault = refusal(400, "InvalidRequest", "status code: 503, SlowDown, RequestTimeout")
    proxy.choose_fault = lambda request, attempt: fault if attempt == 1 else "403"
    assert "the server answered 400 (InvalidRequest)" in reader.error("'s3://bucket/t/'")
    assert len(proxy.requests) == 1


def test_a_snapshot_copied_over_another_in_a_store_is_not_served(reader, bucket):
    cache, queries = (
        f"{bucket.url}/cache",
        [f"SELECT value + {n} AS x FROM range(3)" for n in (0, 7)],
    )
    reader.output(queries[0], "--cache", cache)
    first = bucket.keys("cache/")
    reader.output(queries[1], "--cache", cache)
    second = next(key for key in bucket.keys("cache/") if key not in first)
    for key in first:
        body = bucket.client.get_object(Bucket=bucket.name, Key=key)["Body"].read()
        bucket.put(second.partition(".")[0] + "." + key.partition(".")[2], body)
    assert reader.columns(queries[1], "--cache", cache) == {"x": [7, 8, 9]}
    assert "built under another name" in reader.messages


def test_shards_in_a_store_outlive_a_kill_and_keep_to_the_bound(reader, bucket):
    def shards():
        return [key for key in bucket.keys("cache/") if key.endswith(".shard")]

    def built(*flags):
        assert reader.run(*cached, "--out", "-", *flags) == reader.run(*fresh, "--out", "-")
        stats = json.loads((reader.folder / "stats").read_text())
        return stats["shards_built"], stats["shards_reused"]

    fresh = ["-c", SQL, "--tuning", TUNING]
    cached = [*fresh, "--cache", f"{bucket.url}/cache", "--stats", "stats"]
    write_days(range(20), reader.folder / "data")
    builder = reader.start(*cached)
    while len(shards()) < 3:
        time.sleep(0.01)
    builder.kill()
    reader.finish(builder)
    new, reused = built()
    assert new + reused in (0, 20) and new <= 17
    write_days([20], reader.folder / "data")
    assert built() == (1, 20)

    write_days(range(21, 24), reader.folder / "other")
    fresh[1] = cached[1] = SQL.replace("data", "other")
    # The killed builder's lease holds its shards until it runs out.
    leases = [key for key in bucket.keys("cache/shards/") if "sql-loader-" in key]
    for key in leases:
        bucket.client.delete_object(Bucket=bucket.name, Key=key)
    assert built("--cache-size", "100kB") == (3, 0) and len(shards()) == 3
    reader.run("cache", "clear", f"{bucket.url}/cache")
    assert bucket.keys("cache/") == []
