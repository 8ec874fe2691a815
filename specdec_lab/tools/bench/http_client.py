"""The HTTP client with which the benchmark reaches servers. Every failure is an `OSError`.

httpx2 is imported only once a server is used, because `python course.py gpu` may not have it.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from http.cookiejar import CookieJar, DefaultCookiePolicy
from time import perf_counter
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

MAX_REPLY_BYTES = 100_000_000
MAX_ERROR_BYTES = 2000
METADATA_TIMEOUT = 10  # seconds, for a request that generates no text
LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
END_OF_STREAM = "[DONE]"  # the last event in OpenAI's protocol
UNKNOWN_LINE = re.compile(rb"(?m)^(?!(\xef\xbb\xbf)?(data|id|retry|event)?:)\S.*|^event: ?error")


class StatusError(OSError):
    """The server replied, but not with success."""

    def __init__(self, status: int, body: str) -> None:
        super().__init__(f"HTTP {status}: {body}")
        self.status = status
        self.body = body


class HttpClient:
    """A request with a `body` is a POST of JSON. Its `timeout` is in seconds, for the whole reply.

    Any number of threads may share one client.
    """

    def __init__(self, root: str, api_key: str = "") -> None:
        import httpx2

        self.root = root
        headers = {"Accept-Encoding": "identity"}  # compression would hold back the first token
        if api_key:
            headers["Authorization"] = f"Bearer {api_key}"
        # Each request opens its own connection, so none queues here and none is left to close.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx2.Client(
            transport=httpx2.HTTPTransport(limits=limits, proxy=_proxy_for(root)),
            headers=headers,
            follow_redirects=False,  # prompts and the key go only where they were sent
            # A load balancer's cookie would send every request to the same replica.
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
        )

    def text(self, route: str, timeout: float, body: Any = None) -> str:
        return b"".join(self._chunks(route, timeout, body)).decode(errors="replace")

    def events(self, route: str, timeout: float, body: Any) -> Iterator[str]:
        """Each server-sent event's data, as it arrives.

        The reply of a server that does not stream is one event, followed by `END_OF_STREAM`.
        """
        import httpx2

        received = bytearray()

        def chunks() -> Iterator[bytes]:
            for chunk in self._chunks(route, timeout, body):
                received.extend(chunk)
                yield chunk
            yield b"\n\n"  # ends the last event, if the server did not

        # `Client.sse` has no deadline, and refuses a stream whose content type is missing.
        stream = httpx2.Response(
            200,
            headers={"Content-Type": "text/event-stream"},
            content=chunks(),
            request=httpx2.Request("POST", self.root),
        )
        streamed = False
        for event in httpx2.EventSource(stream, max_event_size=None):
            if event.event == "error":
                raise OSError(f"the server said: {event.data}")
            if event.data:
                streamed = True
                yield event.data.strip()
        # The protocol drops a line that it does not know, and some servers report errors in one.
        if streamed and (unknown := UNKNOWN_LINE.search(received)):
            raise OSError(f"the server said: {unknown[0].decode(errors='replace')}")
        if not streamed and received.strip():
            yield received.decode(errors="replace")
            yield END_OF_STREAM

    def _chunks(self, route: str, timeout: float, body: Any) -> Iterator[bytes]:
        import httpx2

        method = "GET" if body is None else "POST"
        url = f"{self.root}/{route}"
        deadline = perf_counter() + timeout
        try:
            with self._client.stream(method, url, json=body, timeout=timeout) as response:
                chunks = _within_limits(response.iter_bytes(), deadline)
                if response.is_success:
                    yield from chunks
                    return
                message = b""
                with suppress(OSError, httpx2.HTTPError):  # the status matters more than the body
                    while len(message) < MAX_ERROR_BYTES and (chunk := next(chunks, b"")):
                        message += chunk
                text = message[:MAX_ERROR_BYTES].decode(errors="replace")
                raise StatusError(response.status_code, text)
        except (httpx2.TimeoutException, TimeoutError) as error:
            raise TimeoutError(f"timed out after {timeout:g} s") from error
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise OSError(str(error) or type(error).__name__) from error


def _within_limits(chunks: Iterator[bytes], deadline: float) -> Iterator[bytes]:
    """httpx2's own timeout starts again with every byte, so a slow trickle would never end."""
    size = 0
    for chunk in chunks:
        size += len(chunk)
        if perf_counter() > deadline:
            raise TimeoutError
        if size > MAX_REPLY_BYTES:
            raise OSError("the reply is too long")
        yield chunk


def _proxy_for(url: str) -> str | None:
    """The system's proxy for this URL. A proxy cannot reach this machine's loopback address."""
    parts = urlsplit(url)
    proxy = getproxies().get(parts.scheme)
    if not proxy or parts.hostname in LOOPBACK_HOSTS or proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
