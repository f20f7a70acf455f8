"""A stub decider, and a stub System One server with the same answers."""

import json
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

from compass.contract.request import validate_request
from compass.contract.response import build_response
from compass.contract.tuned import find_tuned_question
from compass.errors import CompassError, TooManyTokens

MODEL_NAME = "compass-1.2.3"


def build_stub_response(request, name=MODEL_NAME):
    """The scores depend on the state, so that a result on the wrong row is detected."""
    if "too long" in str(request.state):
        return TooManyTokens("The request has too many tokens.")
    scores = {
        key: [zlib.crc32(repr((request.state, o.key)).encode()) / 2**30 for o in question.options]
        for key, question in request.questions.items()
    }
    return build_response(request, name, scores, 7)


class SimulatedKill(BaseException):
    pass


class StubDecider:
    def __init__(self, name=MODEL_NAME, kill_after=None):
        self.name, self.kill_after, self.requests = name, kill_after, []
        self.tuned, self._counter = [], count()

    def answer_each(self, requests):
        for request in requests:
            if next(self._counter) == self.kill_after:
                raise SimulatedKill
            if isinstance(request, CompassError):
                yield request
            else:
                self.requests.append(request)
                yield self._apply_thresholds(request, build_stub_response(request, self.name))

    def _apply_thresholds(self, request, response):
        for name, question in request.questions.items():
            head = find_tuned_question(self.tuned, question)
            if head and head.measured and not isinstance(response, CompassError):
                answer = response.answers[name]
                flags = {"clears_threshold": answer.sureness >= (head.measured.threshold or 2)}
                response.answers[name] = answer.model_copy(update=flags)
        return response


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((self.path, self.headers, body))
        status, payload, *headers = self.server.hook(body) or self._build_default_response(body)
        content = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        self.send_response(status)
        for key, value in [("content-length", len(content)), *headers]:
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(content)

    def _build_default_response(self, body):
        result = build_stub_response(validate_request(body), self.server.name)
        if isinstance(result, CompassError):
            return result.status, result.format_body()
        return 200, result.model_dump()

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """Some tests kill their clients."""


@contextmanager
def serve_stub(hook=lambda body: None):
    """`hook` may return `(status, payload, *headers)` in place of the default response."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.hook, server.name = [], hook, MODEL_NAME
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
