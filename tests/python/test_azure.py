"""Sources and a cache on Azurite, Microsoft's emulator of Azure, behind the proxy that fails.

`scripts/test` installs it, and puts `azurite-blob` on PATH.
"""

import base64
import hmac
import http.client
import io
import os
import re
import shutil
import subprocess
import zlib
from urllib.parse import quote, urlencode

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from proxy import Mock, Proxy, proxied_by, serve
from reading import Reader

ACCOUNT, KEY = "dummy", base64.b64encode(b"dummy-account-key").decode()


def signed_query():
    """A shared access signature for everything in the account."""
    fields = {"sp": "rwdlac", "ss": "b", "srt": "sco", "st": "", "se": "2999-01-01T00:00:00Z"}
    fields |= {"sip": "", "spr": "", "sv": "2019-12-12"}
    text = "\n".join([ACCOUNT, *fields.values(), ""])
    fields["sig"] = base64.b64encode(hmac.digest(base64.b64decode(KEY), text.encode(), "sha256"))
    return urlencode({name: value for name, value in fields.items() if value})


@pytest.fixture(scope="module")
def azurite():
    assert shutil.which("azurite-blob"), "Azurite is not on PATH: run these through scripts/test"
    flags = ["--blobHost", "127.0.0.1", "--blobPort", "0", "--inMemoryPersistence", "--silent"]
    with subprocess.Popen(
        ["azurite-blob", *flags, "--disableTelemetry"],
        env=os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"},
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            ports = (re.search(r"listens on .*:(\d+)", line) for line in server.stdout)
            yield int(next(filter(None, ports))[1])
        finally:
            server.kill()


class Container:
    """Keeps each blob as a local file too."""

    def __init__(self, port, folder):
        self.port, self.folder, self.name = port, folder, f"c{zlib.crc32(bytes(folder))}"
        self.url = f"az://{self.name}"
        self.send("?restype=container&", b"")

    def send(self, path, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        url = f"/{ACCOUNT}/{self.name}{path}{signed_query()}"
        connection.request("PUT", url, body, {"x-ms-blob-type": "BlockBlob"})
        assert connection.getresponse().status == 201
        connection.close()

    def put(self, key, columns, **options):
        sink = io.BytesIO()
        pq.write_table(pa.table(columns), sink, **options)
        self.send(f"/{quote(key)}?", sink.getvalue())
        (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / key).write_bytes(sink.getvalue())


@pytest.fixture
def container(azurite, tmp_path):
    return Container(azurite, tmp_path)


@pytest.fixture
def proxy(azurite):
    proxy = Proxy(azurite)
    # Each attempt at a block has a new id, so it would always be the first.
    proxy.choose_fault = lambda request, attempt: (
        None if "blockid" in request[1] else {1: "503", 2: "cut"}.get(attempt)
    )
    yield proxy
    proxy.close()


@pytest.fixture(params=["key", "signature", "connection string", "signed connection string"])
def reader(program, tmp_path, proxy, request):
    endpoint = f"{proxy.url}/{ACCOUNT}"
    account = {"AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT, "AZURE_STORAGE_ENDPOINT": endpoint}
    connection = f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={endpoint};"
    signed = f"BlobEndpoint={endpoint}/;SharedAccessSignature={signed_query()}"
    env = {
        "key": account | {"AZURE_STORAGE_ACCOUNT_KEY": KEY},
        "signature": account | {"AZURE_STORAGE_SAS_TOKEN": signed_query()},
        "connection string": account | {"AZURE_STORAGE_CONNECTION_STRING": connection},
        "signed connection string": {"AZURE_STORAGE_CONNECTION_STRING": signed},
    }
    return Reader(program, tmp_path, env[request.param] | {"HOME": str(tmp_path)})


def test_faults_change_no_batch(reader, container, proxy):
    random = np.random.default_rng(0)
    for key, rows in [("t/k=a b/0.parquet", 100_000), ("t/k=c/0.parquet", 10)]:
        container.put(key, {"x": random.integers(0, 2**62, rows)})
    for path in ["t", "t/k=*b/*.parquet", "t/k=c/0.parquet"]:
        assert reader.output(f"'{container.url}/{path}'") == reader.output(f"'{path}'")
    assert proxy.faults["503"] and proxy.faults["cut"]
    message = reader.error("'az://no-such-container/t/'")
    assert "ContainerNotFound" in message and "sig=" not in message


def test_a_blob_that_is_overwritten_is_an_error(reader, container, proxy):
    def overwrite_before_the_first_read(request, attempt):
        if request[0] == "GET":
            container.put("t.parquet", {"x": [2]})

    container.put("t.parquet", {"x": [1]})
    proxy.choose_fault = overwrite_before_the_first_read
    assert f"{container.url}/t.parquet was changed" in reader.error(f"'{container.url}/t.parquet'")


@pytest.mark.parametrize("reader", ["key"], indirect=True)
def test_a_glob_takes_the_blob_that_is_named_as_its_start(reader, container):
    container.put("d/train.parquet", {"x": [1]})
    container.put("d/train.parquet-more.parquet", {"x": [2]})
    assert reader.columns(f"'{container.url}/d/train.parquet*'") == {"x": [1, 2]}
    container.send("/d/x//other?", b"not data")
    assert reader.columns(f"'{container.url}/d/*.parquet'") == {"x": [1, 2]}


def test_the_suffix_of_a_connection_string_names_the_host(program, tmp_path):
    def answer(request):
        return (403, {}, "") if request.method == "CONNECT" else serve(request, b"x\n1\n")

    fields = f"AccountName={ACCOUNT};AccountKey={KEY};EndpointSuffix=cloud.invalid"
    with Mock(answer) as server:
        connection = {"AZURE_STORAGE_CONNECTION_STRING": f"DefaultEndpointsProtocol=http;{fields}"}
        reader = Reader(program, tmp_path, connection | proxied_by(server))
        assert reader.columns("'az://c/t.csv'") == {"x": [1]}
    assert {it.path for it in server.requests} == {"http://dummy.blob.cloud.invalid/c/t.csv"}


# Azurite answers 500 to a delete that comes with a signature.
@pytest.mark.parametrize("reader", ["key"], indirect=True)
def test_a_cache(reader, container, proxy):
    def parts_written():
        return sum(method == "PUT" and ".part" in path for method, path, *_ in proxy.requests)

    sql, cache = "SELECT * FROM range(1000) ORDER BY random()", f"{container.url}/cache"
    assert reader.output(sql, "--cache", cache) == reader.output(sql)
    assert parts_written() > 0
    proxy.requests.clear()
    assert reader.output(sql, "--cache", cache) == reader.output(sql)
    assert parts_written() == 0
    assert "1,000" in reader.run("cache", "list", cache).decode()
    reader.run("cache", "clear", cache)
    assert "1,000" not in reader.run("cache", "list", cache).decode()
