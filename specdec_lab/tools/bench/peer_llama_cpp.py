"""A running `llama-server`, as a contender. How it speculates is set when it is started."""

import json
from pathlib import Path, PureWindowsPath
from time import perf_counter
from typing import Any

from specdec_lab.tools.bench.answer import Answer
from specdec_lab.tools.bench.http_client import METADATA_TIMEOUT, HttpClient, StatusError
from specdec_lab.tools.bench.server import MALFORMED_REPLY, parse_address
from specdec_lab.tools.sampling_options import Sampling

COMPLETION_TIMEOUT = 1800  # seconds


class LlamaServer:
    def __init__(self, address: str, sampling: Sampling) -> None:
        """`address` is a URL, or LABEL=URL to tell several servers apart."""
        label, self.url = parse_address(address)
        self.name = f"llama.cpp, {label or 'server'}"
        self.sampling = sampling
        self._http = HttpClient(self.url)

    def describe(self) -> str:
        properties = self._request("props", METADATA_TIMEOUT)
        model_path = PureWindowsPath(str(properties.get("model_path")))  # splits at / and at \
        return f"{model_path.name}, build {properties.get('build_info')}"

    def local_files(self) -> list[Path]:
        """Its weights, if it runs on this machine."""
        path = Path(str(self._request("props", METADATA_TIMEOUT).get("model_path")))
        return [path] if path.suffix == ".gguf" and path.is_file() else []

    def __call__(self, ids: list[int], max_new_tokens: int) -> dict[str, Answer]:
        sampler = self.sampling.sampler()
        body = {
            "prompt": ids,
            "n_predict": max_new_tokens,
            "return_tokens": True,
            "cache_prompt": False,
            # Our samplers in our order, and none of the server's defaults.
            "samplers": ["penalties", "temperature", "top_k", "top_p"],
            "repeat_penalty": sampler.repetition_penalty,
            "repeat_last_n": len(ids) + max_new_tokens,
            "temperature": sampler.temperature,
            "top_k": sampler.top_k,
            "top_p": sampler.top_p,
            "seed": self.sampling.seed,
        }
        began = perf_counter()
        reply = self._request("completion", COMPLETION_TIMEOUT, body)
        seconds = perf_counter() - began
        try:
            return {self.name: _answer_from(reply, seconds)}
        except MALFORMED_REPLY as error:
            raise ValueError(
                f"{self.url} gave no tokens and timings. Is it a recent llama-server?"
            ) from error

    def _request(self, route: str, timeout: float, body: Any = None) -> dict[str, Any]:
        try:
            return dict(json.loads(self._http.text(route, timeout, body)))
        except StatusError as error:
            raise OSError(
                f"{self.url} refused /{route} with {error.status}: {error.body[:300]!r}"
            ) from error
        except (OSError, *MALFORMED_REPLY) as error:
            raise OSError(
                f"No llama-server answered at {self.url} ({error}). Start it, or correct the "
                "address."
            ) from error


def _answer_from(reply: dict[str, Any], seconds: float) -> Answer:
    tokens = [int(token) for token in reply["tokens"]]
    if not tokens:
        raise ValueError("an empty answer")
    timings = reply["timings"]
    accepted = int(timings.get("draft_n_accepted", 0))
    return Answer(
        tokens,
        seconds,
        prefill_seconds=seconds - timings["predicted_ms"] / 1000,
        target_passes=max(1, len(tokens) - accepted),  # each pass adds one token of the target's
        accepted=accepted,
        tested=None,
        proposed=int(timings.get("draft_n", 0)),
    )
