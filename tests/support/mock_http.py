"""A mock of a third-party HTTP server, on loopback."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def start_mock_server(handle_request):
    """Yield the server's URL. `handle_request(request, body)` returns (status, headers, body)."""

    class Handler(BaseHTTPRequestHandler):
        def send_mock_response(self):
            request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = handle_request(self, request_body)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_POST = send_mock_response

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
