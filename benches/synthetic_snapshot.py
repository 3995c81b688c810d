"""A store that pretends to hold a snapshot of any size, made of copies of one real run."""

import json
import struct
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlparse

import xxhash

# Rows of 208 bytes, enough for four full runs. The tuning stores even these in a volume.
SQL = "SELECT value AS id, lpad(value::TEXT, 192) AS x FROM range(316000) ORDER BY random()"
FLAGS = ["-c", SQL, "--tuning", "large_windows=2"]
VOLUME_RUNS = 512
MAGIC, HEADER_BYTES, FOOTER_BYTES = b"SQLLSNAP", 12, 24


def split_head(head: bytes) -> tuple[bytes, dict[str, Any]]:
    start = len(head) - FOOTER_BYTES - struct.unpack_from("<Q", head, -FOOTER_BYTES)[0]
    return head[HEADER_BYTES:start], json.loads(head[start:-FOOTER_BYTES])


def join_head(index: bytes, manifest: dict[str, Any]) -> bytes:
    text = json.dumps(manifest | {"index_hash": xxhash.xxh3_64_intdigest(index)}).encode()
    footer = struct.pack("<QQ", len(text), xxhash.xxh3_64_intdigest(text)) + MAGIC
    return MAGIC + struct.pack("<I", 2) + index + text + footer


def mix(bits: int) -> int:
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


class SyntheticStore(ThreadingHTTPServer):
    """Answers as S3 does, on loopback. `requests` has each one's method, path and bytes."""

    request_queue_size = 256

    def __init__(self, program: object) -> None:
        with tempfile.TemporaryDirectory() as cache:
            command = [str(program), "prepare", *FLAGS, "--cache", cache]
            subprocess.run(command, check=True, capture_output=True)
            [head], [volume] = (Path(cache).glob(it) for it in ("*.snapshot", "shards/*.snapshot"))
            self.name, self.manifest = head.name, split_head(head.read_bytes())[1]
            index, self.volume = split_head(volume.read_bytes())
            self.part = volume.with_suffix(f".{0:016x}.part").read_bytes()
        run = self.volume["sections"][0][0]
        self.index = index[: 8 * run["blocks"]] * VOLUME_RUNS
        rows, digest = struct.unpack_from("<I", self.index, -4)[0] * VOLUME_RUNS, 0
        for _ in range(VOLUME_RUNS):
            digest = mix(digest ^ run["digest"])
        runs = [run | {"part": number} for number in range(VOLUME_RUNS)]
        self.volume |= {"sections": [runs], "rows": rows}
        size = len(self.part) * VOLUME_RUNS
        self.entry = {"rows": rows, "bytes": size, "sum": 0, "digest": digest}
        self.head = b""
        self.requests: list[tuple[str, str, int]] = []
        super().__init__(("127.0.0.1", 0), Handler)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def resize(self, size: float) -> None:
        count = round(size / self.entry["bytes"])
        volumes = [self.entry | {"key": f"{number:032x}"} for number in range(count)]
        rows = count * self.entry["rows"]
        self.head = join_head(b"", self.manifest | {"volumes": volumes, "rows": rows})
        self.requests.clear()

    def environment(self) -> dict[str, str]:
        keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
        return keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}"}

    def read(self, name: str) -> bytes:
        if name == self.name:
            return self.head
        if name.endswith(".snapshot"):
            return join_head(self.index, self.volume | {"key": name[3:35]})
        return self.part

    def listing(self, prefix: str) -> bytes:
        item = f"""<Contents><Key>{self.name}</Key><Size>{len(self.head)}</Size><ETag>"1"</ETag>
            <LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"""
        return (
            f"<ListBucketResult>{item * self.name.startswith(prefix)}</ListBucketResult>".encode()
        )

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A rank that ends drops the downloads that it no longer needs."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: SyntheticStore

    def answer(self) -> None:
        url, status, body = urlparse(self.path), 200, b""
        headers = {"ETag": '"1"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "list-type" in url.query:
            body = self.server.listing(parse_qs(url.query).get("prefix", [""])[0])
        elif self.command == "POST":
            body = b"<DeleteResult><Deleted><Key>lease</Key></Deleted></DeleteResult>"
        elif self.command == "GET":
            body = self.server.read(url.path.rpartition("/")[2])
        if span := self.headers.get("Range"):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
            status, body = 206, body[first : last + 1]
        self.server.requests.append((self.command, f"{self.path} {span or ''}", len(body)))
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *_: object) -> None:
        pass
