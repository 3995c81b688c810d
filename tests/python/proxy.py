"""An HTTP proxy on loopback that fails on purpose, and records what it is asked."""

import http.client
import threading
from collections import Counter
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


class Proxy(Server):
    def __init__(self, port):
        self.port, self.requests, self.faults = port, [], Counter()
        self.lock = threading.Lock()
        # From a request and how often it has been made: "403", "503", "cut", "drop" or None.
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
