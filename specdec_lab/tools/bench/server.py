"""A client for any OpenAI-compatible server, which times one streamed request."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from specdec_lab.models.prompts import split_request
from specdec_lab.tools.bench.http_client import (
    END_OF_STREAM,
    METADATA_TIMEOUT,
    HttpClient,
    StatusError,
)
from specdec_lab.tools.sampling_options import Sampling
from specdec_lab.trace import Counts

API_KEY_VARIABLE = "SPECDEC_API_KEY"
# What reading a reply raises when its JSON has an unexpected form.
MALFORMED_REPLY = (ValueError, TypeError, AttributeError, KeyError, RecursionError)
EVENT_KEYS = {"choices", "usage", "error", "sglext", "metrics"}  # an event has at least one
FAILURES = ("abort", "error")  # values of finish_reason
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
            if reply.first_token_seconds is None and not reply.tokens:
                raise ValueError("the reply was empty")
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
    if event.get("error"):
        raise ValueError(f"the server said: {event['error']}")
    choices = event.get("choices") or [{}]
    choice = choices[0]
    if choice.get("finish_reason") in FAILURES:
        raise ValueError(f"the server gave the request up, with {choice['finish_reason']!r}")
    delta = choice.get("delta") or {}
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
