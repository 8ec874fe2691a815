"""A client for any OpenAI-compatible server, which times one streamed request."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from http.cookiejar import CookieJar, DefaultCookiePolicy
from time import perf_counter
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from specdec_lab.models.prompts import split_request
from specdec_lab.tools.options import Sampling
from specdec_lab.trace import Counts

# The HTTP client with which the benchmark reaches servers. Every failure is an `OSError`. httpx2 is
# imported only once a server is used, because `python course.py gpu` may not have it.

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
        if streamed and (unknown := UNKNOWN_LINE.search(received.replace(b"\r", b"\n"))):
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


API_KEY_VARIABLE = "SPECDEC_API_KEY"
# What reading a reply raises when its JSON has an unexpected form.
MALFORMED_REPLY = (ValueError, TypeError, AttributeError, KeyError, RecursionError, OverflowError)
EVENT_KEYS = {"choices", "usage", "error", "sglext", "metrics"}  # an event has at least one
# The values of finish_reason with which an answer is whole. Any other is a failure.
ENDINGS = re.compile(r"(?i)stop\w*|eos\w*|end_turn|\w*length|max_tokens|tool_calls|function_call")
OPENAI_FIELDS = {
    "max_tokens",
    "temperature",
    "top_p",
    "seed",
    "frequency_penalty",
    "presence_penalty",
}
# Ours and transformers' order. By default llama.cpp applies the temperature last.
LLAMA_CPP_SAMPLERS = ["penalties", "temperature", "top_k", "top_p"]
WHOLE_CONTEXT = 1 << 20  # tokens
VLLM_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
VLLM_PROPOSED = "vllm:spec_decode_num_draft_tokens_total"


@dataclass
class Reply:
    """One request's measurements. None means that the server did not report the value."""

    seconds: float = 0.0
    first_token_seconds: float | None = None
    tokens: int | None = None
    accepted: int | None = None  # draft tokens
    proposed: int | None = None
    error: str | None = None

    @property
    def counts(self) -> Counts:
        return Counts(
            tokens=self.tokens or 0, proposed=self.proposed or 0, accepted=self.accepted or 0
        )


def request_options(sampling: Sampling, max_new_tokens: int) -> dict[str, Any]:
    """Every sampling setting, since a server fills one that is left out with its own default."""
    sampler = sampling.sampler()
    return {
        "max_tokens": max_new_tokens,
        "temperature": sampler.temperature,
        "top_p": sampler.top_p,
        "top_k": sampler.top_k or -1,  # off in vLLM, SGLang and llama.cpp; SGLang refuses 0
        "min_p": 0.0,
        "repetition_penalty": sampler.repetition_penalty,
        "frequency_penalty": 0.0,
        "presence_penalty": 0.0,
        "seed": sampling.seed,
    }


def parse_address(address: str) -> tuple[str | None, str]:
    """The label and the URL, from a URL or from LABEL=URL. Labels tell several servers apart."""
    match = re.fullmatch(r"(?:(?P<label>[\w .+-]+)=)?(?P<url>https?://[^\s@?#]+?)/*", address)
    if not match:
        raise ValueError(
            "That is not a server's address. Write http://127.0.0.1:8080, or with a label, "
            f"draft=http://127.0.0.1:8080. A key goes in {API_KEY_VARIABLE}."
        )
    return match["label"], match["url"]


class Server:
    def __init__(self, address: str, model: str | None, timeout: float, chat: bool) -> None:
        label, url = parse_address(address)
        self.root = re.sub(r"/v1(/(chat/)?completions)?$", "", url)
        self.name = label or self.root
        self.timeout = timeout
        self.chat = chat

        self._api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise ValueError(
                f"{API_KEY_VARIABLE} has a character that a key cannot have. Set it again."
            )
        self._http = HttpClient(self.root, self._api_key)

        models = self._list_models()
        names = [entry.get("id") for entry in models]
        if not model and len(names) > 1:
            raise ValueError(
                f"{self.root} serves several models. Give --model, such as {names[:8]}."
            )
        self.model = model or (names[0] if names else None)
        self.is_sglang = any(entry.get("owned_by") == "sglang" for entry in models)
        self.is_llama_cpp = any(entry.get("owned_by") == "llamacpp" for entry in models)
        self.left_out: set[str] = set()  # fields that it refuses

    def warm_up(self, options: Mapping[str, Any]) -> None:
        """It has a prompt of its own, so that no timed one gets into the prefix cache."""
        short = {**options, "max_tokens": 4}
        error = self.ask("Hello.", short).error or ""
        if error.startswith(("HTTP 400", "HTTP 422")):
            # A strict server takes only OpenAI's own fields. Those that are off can be spared.
            defaults = request_options(Sampling(), 4)
            unset = {name for name, value in defaults.items() if options.get(name) == value}
            self.left_out = unset - OPENAI_FIELDS
            if self.ask("Hello.", short).error:
                self.left_out = set()

    def ask(self, prompt: Any, options: Mapping[str, Any]) -> Reply:
        """`options` are fields of the request. A failure is recorded in the reply, not raised."""
        route = "v1/chat/completions" if self.chat else "v1/completions"
        body = self._request_body(prompt, options)
        reply = Reply()
        finished = False
        began = perf_counter()
        try:
            for data in self._http.events(route, self.timeout, body):
                if data == END_OF_STREAM:
                    finished = True
                else:
                    finished |= _record_event(_parse_event(data), reply, perf_counter() - began)
            if not finished:
                raise ValueError("the reply broke off before its end")
            if reply.first_token_seconds is None and reply.tokens != 1:  # the end token alone
                raise ValueError("the reply was empty")
            if min(reply.tokens or 0, reply.accepted or 0, reply.proposed or 0) < 0:
                raise ValueError("the reply has a negative count")
        except (OSError, *MALFORMED_REPLY) as error:
            reply.error = self._safe_message(error)
        reply.seconds = perf_counter() - began
        return reply

    def counters(self) -> tuple[float, float] | None:
        """Accepted and proposed draft tokens so far. These are vLLM's, for the whole server."""
        with suppress(OSError, *MALFORMED_REPLY):
            metrics = self._http.text("metrics", METADATA_TIMEOUT)
            return _sum_counter(metrics, VLLM_ACCEPTED), _sum_counter(metrics, VLLM_PROPOSED)
        return None

    def _request_body(self, prompt: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        if self.chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        prompt, request = split_request(prompt) if self.chat else (prompt, {})
        body = {
            "messages" if self.chat else "prompt": prompt,
            **options,
            **request,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.model:
            body["model"] = self.model
        if self.is_sglang:
            body["return_spec_tokens_details"] = True
        if self.is_llama_cpp and "repetition_penalty" in options:
            body["samplers"] = LLAMA_CPP_SAMPLERS
            body["repeat_penalty"] = options["repetition_penalty"]
            if options["repetition_penalty"] != 1:
                body["repeat_last_n"] = WHOLE_CONTEXT
        return {name: value for name, value in body.items() if name not in self.left_out}

    def _list_models(self) -> list[dict[str, Any]]:
        try:
            listing = json.loads(self._http.text("v1/models", METADATA_TIMEOUT))
            return [dict(entry) for entry in listing["data"]]
        except StatusError as error:
            if error.status in (401, 403):
                raise OSError(
                    f"{self.root} wants a key, or another one. Set {API_KEY_VARIABLE}."
                ) from None
        except OSError as error:
            raise OSError(
                f"No server answered at {self.root} ({error}). Start it, or correct the address."
            ) from None
        except MALFORMED_REPLY:
            pass
        return []  # not every server lists its models

    def _safe_message(self, error: Exception) -> str:
        """Short enough to print and save, and free of the API key and control characters."""
        message = str(error) if isinstance(error, OSError | ValueError) else repr(error)
        if self._api_key:
            message = message.replace(self._api_key, "[key]")
        return "".join(char if char.isprintable() else " " for char in message[:300])


def _sum_counter(metrics: str, name: str) -> float:
    """A counter in Prometheus's text format, summed over its labels."""
    values = re.findall(rf"^{name}(?:{{.*}})? (\S+)", metrics, re.MULTILINE)
    if not values:
        raise KeyError(name)
    return sum(map(float, values))


def _parse_event(data: str) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        event = dict(json.loads(data))
        if event.keys() & EVENT_KEYS:
            return event
    raise ValueError(f"not an OpenAI-style reply: {data[:2000]}")


def _record_event(event: dict[str, Any], reply: Reply, seconds: float) -> bool:
    """Update `reply` from an event that arrived after `seconds`. Return whether it is the last."""
    choice = (event.get("choices") or [{}])[0]
    if error := event.get("error") or choice.get("error"):
        raise ValueError(f"the server said: {error}")
    if not ENDINGS.fullmatch(choice.get("finish_reason") or "stop"):
        raise ValueError(f"the server gave the request up, with {choice['finish_reason']!r}")
    delta = choice.get("delta") or choice.get("message") or {}
    has_output = choice.get("text") or any(delta[key] for key in delta if key != "role")
    if has_output and reply.first_token_seconds is None:
        reply.first_token_seconds = seconds

    # Counting events would not count tokens: with speculation, one event may hold several.
    usage = event.get("usage") or {}
    if usage.get("completion_tokens") is not None:
        reply.tokens = int(usage["completion_tokens"])

    llama_cpp = event.get("timings") or {}
    if "draft_n" in llama_cpp:
        reply.accepted = int(llama_cpp["draft_n_accepted"])
        reply.proposed = int(llama_cpp["draft_n"])

    if vllm := (event.get("metrics") or {}).get("speculative_decoding"):
        reply.accepted = int(vllm["num_accepted_draft_tokens"])
        reply.proposed = int(vllm["num_draft_tokens"])

    sglang = event.get("sglext") or {}
    if details := sglang.get("spec_tokens_details"):
        reply.accepted = int(details["spec_num_correct_drafts"])
        reply.proposed = int(details["spec_num_proposed_drafts"])
    return bool(choice.get("finish_reason"))
