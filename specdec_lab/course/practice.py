"""Just enough of an OpenAI-compatible server to practise on (lesson 13). It is not for serving."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from queue import Empty, SimpleQueue
from socket import SOMAXCONN
from socketserver import ThreadingTCPServer
from typing import Any

from specdec_lab import Model, Run, Step
from specdec_lab.batching import Job, schedule
from specdec_lab.draft import Drafter, Load
from specdec_lab.generation import GenerationOptions, prepare
from specdec_lab.utils.checks import whole_number

SAMPLING_FIELDS = ("temperature", "top_p", "seed")

Outbox = SimpleQueue[Step | Exception]  # one request's steps, on their way to its client


class _Server(ThreadingTCPServer):
    """Unlike an `HTTPServer`, it does not look up its own name, which can stall on macOS."""

    daemon_threads = True
    request_queue_size = SOMAXCONN  # the default is 5, and Windows refuses any more connections


class _Engine:
    """Continuous batching over the requests that have arrived, in one thread."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.load = Load()
        self.inbox: SimpleQueue[tuple[Callable[[], Job], Outbox]] = SimpleQueue()
        self.arrived = threading.Event()
        self.closed = False
        self._outboxes: list[Outbox] = []  # by the scheduler's index

    def __iter__(self) -> Iterator[Job]:
        return self

    def __next__(self) -> Job:
        """The scheduler asks again whenever a slot is free, even after a StopIteration."""
        try:
            start, outbox = self.inbox.get_nowait()
        except Empty:
            raise StopIteration from None
        self._outboxes.append(outbox)
        return start()

    def run(self) -> None:
        while self.arrived.wait() and not self.closed:
            self.arrived.clear()
            self._outboxes = []
            try:
                for index, step in schedule(self, self.batch_size):
                    self._outboxes[index].put(step)
            except Exception as error:  # a failed pass fails every request in the batch
                for outbox in self._outboxes:
                    outbox.put(error)
                self.arrived.set()  # others may be waiting


@contextmanager
def practice_server(
    target: Model, drafter: Drafter | None = None, batch_size: int = 1
) -> Iterator[str]:
    """Yield its address, on loopback. `batch_size` requests run at once, and the others queue."""
    engine = _Engine(whole_number("batch_size", batch_size, minimum=1))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_error(404)

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            with suppress(ConnectionError):  # the client may give up
                for event in _events(engine, target, drafter, request):
                    self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

        def log_message(self, *_: Any) -> None:
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        threading.Thread(target=engine.run, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
            engine.closed = True
            engine.arrived.set()


def _events(
    engine: _Engine, target: Model, drafter: Drafter | None, request: dict[str, Any]
) -> Iterator[dict]:
    prompt = request.get("messages") or request.get("prompt", "")
    sampling = {key: value for key, value in request.items() if key in SAMPLING_FIELDS}
    max_new_tokens = request.get("max_tokens", 64)
    options = GenerationOptions(drafter=drafter, max_new_tokens=max_new_tokens, **sampling)
    outbox: Outbox = SimpleQueue()
    try:
        engine.inbox.put((prepare(target, prompt, options, engine.load), outbox))
    except (ValueError, TypeError) as error:
        yield {"error": str(error)}
        return
    engine.arrived.set()

    run = Run([])
    while max_new_tokens and not (run.steps and run.finish_reason):
        step = outbox.get()
        if isinstance(step, Exception):
            yield {"error": str(step)}
            return
        run.steps.append(step)
        yield {"choices": [{"delta": {"content": step.text}}]}
    yield {
        "choices": [{"finish_reason": "length" if run.finish_reason == "length" else "stop"}],
        "usage": {"completion_tokens": len(run.tokens)},
        "timings": {"draft_n": run.proposed, "draft_n_accepted": run.accepted},  # as llama.cpp
    }
