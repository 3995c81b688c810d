"""What web servers and Google Cloud Storage do with passwords, encodings and headers."""

import base64
import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from proxy import Mock, serve
from reading import Reader

CSV, COLUMNS = b"x\n1\n2\n", {"x": [1, 2]}
CHUNKED, GZIP = {"Transfer-Encoding": "chunked"}, {"Content-Encoding": "gzip"}


@pytest.fixture
def reader(program, tmp_path):
    return Reader(program, tmp_path, {"HOME": str(tmp_path)})


def on_the_web(reader, server):
    return f"'{server.url}/t.csv'"


def in_google_cloud_storage(reader, server):
    account = dict.fromkeys(["private_key", "private_key_id", "client_email"], "dummy")
    reader.env["GOOGLE_SERVICE_ACCOUNT_KEY"] = json.dumps(account | {"disable_oauth": True})
    reader.env["STORAGE_EMULATOR_HOST"] = server.url
    return "read_csv('gs://bucket/t.csv', anonymous => true)"


def test_a_password_is_sent_to_its_host_alone_and_never_shown(reader):
    expected = "Basic " + base64.b64encode("me:hush@é".encode()).decode()

    def guard(request):
        if request.headers["Authorization"] != expected:
            return 401, {}, ""
        if request.path == "/moved.csv":
            return 302, {"Location": f"{other.url}/t.csv"}, ""
        return serve(request, CSV)

    with Mock(lambda request: serve(request, CSV)) as other, Mock(guard) as server:
        url = server.url.replace("//", "//me:hush%40%C3%A9@")
        assert reader.columns(f"'{url}/t.csv'") == reader.columns(f"'{url}/moved.csv'") == COLUMNS
        message = reader.error(f"'{url.replace('%40', '')}/t.csv'")
    assert "401" in message and "hush" not in message
    assert other.requests
    assert not any(it.headers["Authorization"] or "hush" in str(it) for it in other.requests)


@pytest.mark.parametrize(
    "answer",
    [
        lambda request, body: serve(request, gzip.compress(body, mtime=0), GZIP),
        lambda request, body: (200, GZIP, gzip.compress(body)),
        lambda request, body: (200, GZIP | CHUNKED, gzip.compress(body)),
        lambda request, body: (200, GZIP | {"Content-Length": None}, gzip.compress(body)),
        lambda request, body: (200, CHUNKED, body),
        lambda request, body: serve(request, body, CHUNKED),
    ],
    ids=["gzip in ranges", "gzip", "gzip in chunks", "gzip alone", "chunks", "ranges in chunks"],
)
def test_a_file_that_is_encoded_for_its_transfer(reader, answer):
    sink = io.BytesIO()
    pq.write_table(pa.table({"x": np.random.default_rng(0).integers(0, 2**40, 100_000)}), sink)
    reader.write("t.parquet", sink.getvalue())
    with Mock(lambda request: answer(request, sink.getvalue())) as server:
        assert reader.output(f"'{server.url}/t.parquet'") == reader.output("'t.parquet'")


def test_an_archive_that_is_called_encoded_is_read_as_it_is(reader):
    with Mock(lambda request: serve(request, gzip.compress(CSV, mtime=0), GZIP)) as server:
        source = f"read_csv('{server.url}/t.csv.gz', compression => 'gzip')"
        assert reader.columns(source) == COLUMNS


@pytest.mark.parametrize(
    ("headers", "body", "problem"),
    [
        (GZIP | CHUNKED, gzip.compress(CSV)[:-4], "cannot be unpacked"),
        (GZIP, CSV * 10, "cannot be unpacked"),
        ({"Content-Encoding": "br"}, CSV, "Content-Encoding: br"),
        ({"Content-Length": None}, CSV, "gives no length"),
    ],
    ids=["cut", "not gzip", "brotli", "no end"],
)
def test_a_download_that_cannot_be_trusted_is_an_error(reader, headers, body, problem):
    with Mock(lambda request: (200, headers, body)) as server:
        message = reader.error(on_the_web(reader, server))
    assert problem in message and "t.csv" in message and "help:" in message


def test_an_unpacked_file_counts_against_max_spill(reader):
    with Mock(lambda request: (200, GZIP, gzip.compress(b"1\n" * 2**21))) as server:
        assert "max_spill" in reader.error(on_the_web(reader, server), "--max-spill", "1MiB")


def test_an_object_that_google_would_unpack(reader):
    def transcode(request):
        """It ignores the range and gives no length, unless the client accepts gzip."""
        if request.headers["Accept-Encoding"] == "gzip":
            return serve(request, gzip.compress(CSV, mtime=0), GZIP)
        return 200, CHUNKED | {"ETag": 'W/"one"', "x-goog-stored-content-encoding": "gzip"}, CSV

    with Mock(transcode) as server:
        assert reader.columns(in_google_cloud_storage(reader, server)) == COLUMNS
        assert reader.columns(on_the_web(reader, server)) == COLUMNS


@pytest.mark.parametrize("source", [on_the_web, in_google_cloud_storage])
@pytest.mark.parametrize(
    "headers",
    [
        {"Content-Disposition": 'attachment; filename="données.csv"'.encode().decode("latin1")},
        {"x-goog-meta-author": "Zoë".encode().decode("latin1"), "Content-Language": "\xe9"},
        {"ETag": "one"},
    ],
    ids=["file name", "metadata", "unquoted tag"],
)
def test_unusual_headers(reader, source, headers):
    with Mock(lambda request: serve(request, CSV, headers)) as server:
        assert reader.columns(source(reader, server)) == COLUMNS


@pytest.mark.parametrize("source", [on_the_web, in_google_cloud_storage])
def test_a_file_that_changes_is_an_error(reader, source):
    def answer(request):
        return serve(request, CSV, {"ETag": "one" if len(server.requests) == 1 else "two"})

    with Mock(answer) as server:
        assert "t.csv was changed" in reader.error(source(reader, server))
