"""A proxy on loopback that stands between fipsdask and the tests' S3 server, and spoils some requests."""

import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

ERRORS = {"error": (500, "InternalError"), "busy": (503, "SlowDown")}
TROUBLES = (*ERRORS, "slow", "unanswered", "cut short")


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if (trouble := self.server.choose(self.command, self.path)) in ERRORS:
            status, code = ERRORS[trouble]
            text = f"<Error><Code>{code}</Code><Message>Try again.</Message></Error>".encode()
            return self.answer(status, {}, text)
        with closing(HTTPConnection("127.0.0.1", self.server.target)) as connection:
            connection.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            found = connection.getresponse()
            content = found.read()
        time.sleep(0.5 * (trouble == "slow"))
        self.close_connection = trouble in ("unanswered", "cut short")
        if trouble == "unanswered":  # though the server has done what was asked
            return None
        headers = {name: value for name, value in found.getheaders() if name != "Transfer-Encoding"}
        return self.answer(found.status, headers, content, len(content) // 2 if trouble == "cut short" else None)

    def answer(self, status, headers, content, stop=None):
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[:stop])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class _Server(ThreadingHTTPServer):
    def handle_error(self, *_):
        """Say nothing of clients that were killed."""


@contextmanager
def proxy_to(endpoint, choose=lambda method, path: None):
    """Give a server with a `url`. Its `choose` sees each request, and returns one of the TROUBLES or None."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.target, server.choose = int(endpoint.rpartition(":")[2]), choose
        server.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
