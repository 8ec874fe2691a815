"""The HTTP client, against a stand-in on loopback. A request's route tells it how to behave."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from specdec_lab.tools.bench import server as http_client
from specdec_lab.tools.bench.server import HttpClient, StatusError
from tests.notebooks import ROOT

CLIENTS = 120  # more than httpx2's default limit on connections


class StandIn(ThreadingHTTPServer):
    request_queue_size = CLIENTS

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.body = b"ok"
        self.requests = []
        self.barrier = threading.Barrier(CLIENTS, timeout=30)
        self.go_on = threading.Event()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, self.headers))
        if self.path == "/meet":
            self.server.barrier.wait()
        self.send_response({"/move": 307, "/fail-and-pause": 503}.get(self.path, 200))
        self.send_header("Location", "/elsewhere")
        self.send_header("Set-Cookie", "replica=1")
        self.end_headers()
        self.wfile.write(self.server.body)
        if self.path.endswith("pause"):
            self.server.go_on.wait(30)
            with suppress(OSError):
                self.wfile.write(b"data: late\n\n")

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.go_on.set()
        server.shutdown()


def test_an_event_is_yielded_before_the_reply_ends(server):
    server.body = b"data: early\n\n"
    events = HttpClient(server.url).events("pause", 10, {})
    assert next(events) == "early"
    server.go_on.set()
    assert list(events) == ["late"]


@pytest.mark.parametrize(
    ("body", "events"),
    [
        (": ping\n\nretry: 5\n\nevent: x\nid: 1\ndata:a\r\n\r\ndata: b", ["a", "b"]),
        ("data: a\u2028b\n\n", ["a\u2028b"]),
        ('{\n\n"whole": 1}', ['{\n\n"whole": 1}', "[DONE]"]),
        ("", []),
    ],
)
def test_streams_and_whole_replies(server, body, events):
    server.body = body.encode()
    assert list(HttpClient(server.url).events("any", 10, {})) == events


def test_no_request_waits_for_another(server):
    client = HttpClient(server.url)
    with ThreadPoolExecutor(CLIENTS) as pool:
        assert set(pool.map(lambda _: client.text("meet", 30), range(CLIENTS))) == {"ok"}


def test_a_silent_server_times_out_and_an_error_keeps_its_status(server):
    client = HttpClient(server.url)
    with pytest.raises(TimeoutError, match="timed out after 0.5 s"):
        client.text("pause", 0.5)
    with pytest.raises(StatusError, match="HTTP 503: ok"):
        client.text("fail-and-pause", 0.5)


def test_a_reply_has_a_size_limit(server, monkeypatch):
    monkeypatch.setattr(http_client, "MAX_REPLY_BYTES", 1)
    with pytest.raises(OSError, match="too long"):
        HttpClient(server.url).text("any", 10)


def test_no_redirect_is_followed_and_no_cookie_or_compression_is_used(server):
    client = HttpClient(server.url, api_key="sesame")
    with pytest.raises(StatusError, match="HTTP 307"):
        client.text("move", 10)
    client.text("again", 10)
    assert [path for path, _ in server.requests] == ["/move", "/again"]
    _, headers = server.requests[-1]
    assert headers["Authorization"] == "Bearer sesame"
    assert headers["Accept-Encoding"] == "identity"
    assert "Cookie" not in headers


@pytest.mark.parametrize(
    ("loopback", "no_proxy", "proxied"),
    [(True, "", False), (False, "", True), (False, "127.0.0.1", False)],
)
def test_the_proxy_is_for_remote_hosts_only(server, loopback, no_proxy, proxied, monkeypatch):
    """The stand-in is its own proxy. A request that is meant for a proxy names the whole URL."""
    monkeypatch.setenv("http_proxy", server.url.removeprefix("http://"))
    monkeypatch.setenv("no_proxy", no_proxy)
    if not loopback:
        monkeypatch.setattr(http_client, "LOOPBACK_HOSTS", ())
    HttpClient(server.url).text("any", 10)
    path, _ = server.requests[-1]
    assert path == (f"{server.url}/any" if proxied else "/any")


@pytest.mark.slow
def test_the_command_line_loads_without_httpx2():
    code = """
import sys
import specdec_lab.models.loading  # some versions of huggingface_hub import it themselves
sys.modules["httpx2"] = None
import specdec_lab.tools.cli
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
