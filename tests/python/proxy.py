"""HTTP servers on loopback that record what they are asked: a mock, and a proxy that fails."""

import http.client
import re
import threading
from collections import Counter, namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """The program cancels reads that it no longer needs."""

    def close(self):
        self.shutdown()
        self.server_close()

    def __exit__(self, *error):
        self.close()


class Proxy(Server):
    def __init__(self, port):
        self.port, self.requests, self.faults = port, [], Counter()
        self.lock = threading.Lock()
        # From a request and how often it has been made: "403", "503", "cut", "drop" or None,
        # or a status and a body to answer with.
        self.choose_fault = lambda request, attempt: None
        self.attempts = Counter()
        super().__init__(Relay)


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = (self.command, self.path, self.headers.get("Range"))
        with proxy.lock:
            proxy.requests.append((*request, self.headers))
            proxy.attempts[request] += 1
            fault = proxy.choose_fault(request, proxy.attempts[request])
            proxy.faults[fault] += 1
        if fault in ("403", "503"):
            return self.reply(int(fault), [("Content-Length", "0")], b"")
        if isinstance(fault, tuple):
            return self.reply(fault[0], [("Content-Length", len(fault[1]))], fault[1])
        connection = http.client.HTTPConnection("127.0.0.1", proxy.port)
        connection.request(self.command, self.path, body, dict(self.headers))
        response = connection.getresponse()
        body = response.read()
        connection.close()
        self.close_connection = fault is not None
        if fault != "drop":
            own = ("connection", "transfer-encoding")
            headers = [it for it in response.getheaders() if it[0].lower() not in own]
            if response.chunked and self.command != "HEAD":
                headers.append(("Content-Length", str(len(body))))
            self.reply(response.status, headers, body[: len(body) // 2] if fault else body)

    def reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *args):
        pass


class Mock(Server):
    """`answer` gives a request's status, headers and body. A header of None is left out."""

    def __init__(self, answer):
        self.answer, self.requests = answer, []
        super().__init__(Answer)


class Answer(Relay):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        request = Request(self.command, self.path, self.headers, body)
        self.server.requests.append(request)
        status, headers, body = self.server.answer(request)
        body = body.encode() if isinstance(body, str) else body
        if "Transfer-Encoding" in headers:
            body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
        else:
            headers = {"Content-Length": len(body)} | headers
            self.close_connection = headers["Content-Length"] != len(body)
        headers = [it for it in headers.items() if it[1] is not None]
        self.reply(status, headers, b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_CONNECT = answer


Request = namedtuple("Request", "method path headers body")


def serve(request, body, headers=()):
    """The answer for a file, or for the range of it that is asked for."""
    headers = {"ETag": '"one"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"} | dict(headers)
    if request.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
        return 412, {}, b""
    if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))):
        return 200, headers, body
    first, last = int(span[1]), min(int(span[2]), len(body) - 1)
    headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
    return 206, headers, body[first : last + 1]


def proxied_by(server):
    """Variables under which a request for any other host comes to `server`, and goes no further."""
    return {"HTTP_PROXY": server.url, "HTTPS_PROXY": server.url, "NO_PROXY": "127.0.0.1"}
