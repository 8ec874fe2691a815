"""What a pass and a draft token cost in the serving engine itself, from requests to its servers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mean
from typing import Any

import numpy as np

from specdec_lab.tools.bench.server import Server
from specdec_lab.tools.bench.serving import put_under_load
from specdec_lab.tools.tune.cost_model import Latencies, MeanRequest, Speedup, Timing
from specdec_lab.tools.tune.engines import Setting
from specdec_lab.trace import Counts

# In plain passes. A draft token that seems cheaper than this was timed against a slowed plain pass.
MIN_DRAFT_TOKEN_COST = 0.005
MAX_SPREAD = 1.2  # between a plain pass's times in two turns; more is noise


@dataclass
class Probe:
    """Totals over some requests to one server."""

    requests: int = 0
    prompt_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    counts: Counts = Counts()  # without each answer's first token
    turns: list[tuple[float, Counts]] = field(default_factory=list)  # each one's decode seconds

    def timing(self, prompt_tokens: float) -> Timing:
        """For a request with a prompt of this length."""
        ttft = self.prefill_seconds * prompt_tokens / self.prompt_tokens
        return Timing(ttft, tpot=self.decode_seconds / self.counts.tokens)

    def send(self, server: Server, prompts: Sequence[list[int]], options: dict[str, Any]) -> None:
        """Send the prompts all at once, and add what they took to the totals."""
        *_, results = put_under_load(server, [("", ids) for ids in prompts], len(prompts), options)
        seconds_before = self.decode_seconds
        for reply in results.replies.values():
            if reply.error or reply.tokens is None:
                cause = reply.error or "it did not count its tokens"
                raise OSError(f"A request to {server.name} failed: {cause}. Check that server.")
            prefill_seconds = reply.first_token_seconds or reply.seconds
            self.prefill_seconds += prefill_seconds
            self.decode_seconds += reply.seconds - prefill_seconds
        counts = results.counts
        tokens = counts.tokens - len(prompts)
        passes = max(0, tokens - counts.accepted)  # each pass adds one token of the target's
        counts = Counts(tokens, passes, proposed=counts.proposed, accepted=counts.accepted)
        self.counts += counts
        self.turns.append((self.decode_seconds - seconds_before, counts))
        self.requests += len(prompts)
        self.prompt_tokens += sum(map(len, prompts))


@dataclass(frozen=True)
class EngineCosts:
    """A step costs one plain pass, and a marginal cost for each draft token.

    That cost has the drafting, the verifying and all the engine's overheads in it. Other load on
    the machine only ever slows a turn, so the faster half of each server's turns count.
    """

    plain: Probe
    speculative: dict[Setting, Probe]  # on the same prompts; each proposed some tokens
    ours: Latencies  # our decoder's, for a draft token that the probes cannot give a cost to

    @property
    def pass_seconds(self) -> float:
        return _faster_half(self._pass_seconds_by_turn())

    @property
    def unpriced(self) -> list[Setting]:
        """The settings whose draft tokens seem to be free."""
        return [
            each for each in self.speculative if self._measured_cost(each) < MIN_DRAFT_TOKEN_COST
        ]

    @property
    def is_noisy(self) -> bool:
        times = sorted(self._pass_seconds_by_turn())
        return len(times) < 2 or times[1] > MAX_SPREAD * times[0] or bool(self.unpriced)

    def covers(self, setting: Setting) -> bool:
        return bool(self._probed_like(setting))

    def speedup(
        self, setting: Setting, counts: Counts, request: MeanRequest, concurrency: int
    ) -> Speedup:
        """As `Latencies.speedup`. The probes already ran at this concurrency."""
        plain = Timing(self.plain.timing(request.prompt_tokens).ttft, self.pass_seconds)
        probed = sorted(self._probed_like(setting), key=lambda each: each.k)
        costs = [self._cost(each, concurrency) for each in probed]
        cost = float(np.interp(setting.k, [each.k for each in probed], costs))
        seconds = (counts.passes + counts.proposed * cost) * plain.tpot
        timings = [self.speculative[each].timing(request.prompt_tokens) for each in probed]
        ttft = float(np.mean([timing.ttft for timing in timings]))
        return request.speedup(plain, Timing(ttft, seconds / counts.tokens))

    def _probed_like(self, setting: Setting) -> list[Setting]:
        """Those of the same draft model or head, or of any lookup."""
        return [each for each in self.speculative if each.model_name == setting.model_name]

    def _pass_seconds_by_turn(self) -> list[float]:
        return [seconds / counts.tokens for seconds, counts in self.plain.turns if counts.tokens]

    def _cost(self, setting: Setting, concurrency: int) -> float:
        if setting not in self.unpriced:
            return self._measured_cost(setting)
        return max(MIN_DRAFT_TOKEN_COST, self.ours.draft_token_cost(setting, concurrency))

    def _measured_cost(self, setting: Setting) -> float:
        """Of a draft token, in plain passes."""
        pass_seconds = self.pass_seconds
        return _faster_half(
            [
                (seconds / pass_seconds - counts.passes) / counts.proposed
                for seconds, counts in self.speculative[setting].turns
                if counts.proposed
            ]
        )


def _faster_half(values: list[float]) -> float:
    return mean(sorted(values)[: max(1, len(values) // 2)])
