"""What a pass costs on this machine, and from that whether one more draft token will pay."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from statistics import median

from numpy import interp
from tqdm.auto import trange

from specdec_lab.models import device
from specdec_lab.models.base import Model, Request

CONTEXT = 32  # tokens in the cache while a pass is timed
MEMORY_BOUND_COST = 1.5  # a pass counts as memory-bound while it costs under this many plain ones
MOST_TOKENS_TIMED = 256


@dataclass(frozen=True)
class Costs:
    draft_seconds: float  # one step of the draft
    target_seconds: dict[int, float]  # tokens scored at once -> one pass of the target

    @property
    def c(self) -> float:
        return self.draft_seconds / self.target_seconds[1]

    def verify_cost(self, k: int) -> float:
        """Verifying K draft tokens, in plain passes."""
        if k + 1 not in self.target_seconds:
            raise KeyError(f"K = {k} was not timed. Add it to measure_costs, or try smaller Ks.")
        return self.target_seconds[k + 1] / self.target_seconds[1]

    def pass_seconds(self, tokens: float) -> float:
        """Interpolated from the timings. Beyond them a pass is taken to be compute-bound."""
        widths, seconds = zip(*sorted(self.target_seconds.items()), strict=True)
        return float(interp(tokens, widths, seconds)) * max(1, tokens / widths[-1])

    def under_load(self, sequences: int) -> "Costs":
        """The costs in a batch whose sequences all draft alike. c is taken to stay the same."""
        if sequences == 1:
            return self
        passes = {width: self.pass_seconds(sequences * width) for width in self.target_seconds}
        return Costs(self.c * passes[1], passes)


def measure_costs(target: Model, draft: Model | None, ks: Sequence[int], repeats: int = 5) -> Costs:
    """The draft's step, and the target's pass over each draft length in `ks`."""
    widths = sorted({1, *(k + 1 for k in ks)})
    verification, *drafting = time_passes(
        [(target, widths), *([(draft, [1])] if draft else [])], repeats
    )
    return Costs(drafting[0][1] if drafting else 0.0, verification)


def time_passes(
    wanted: Sequence[tuple[Model, Sequence[int]]], repeats: int, context: int = CONTEXT
) -> list[dict[int, float]]:
    """For each model, the seconds of a pass at each width: a number of tokens, in rising order.

    They are medians over interleaved passes, so that a busy moment slows them all alike.
    """
    passes = [(model, width) for model, widths in wanted for width in widths]
    widest = max(width for _, width in passes)
    caches = {model: model.new_cache(context + widest) for model, _ in wanted}
    context = min(context, *(model.max_positions - width for model, width in passes))
    for model, cache in caches.items():
        model.score([0] * max(1, context), cache, last=1)
    samples: list[list[float]] = [[] for _ in passes]
    for _ in trange(1 + repeats, desc="Timing passes", leave=False, delay=2):
        for (model, width), times in zip(passes, samples, strict=True):
            began = device.now()
            model.forward(Request(model, caches[model], [0] * width))  # logits stay on a GPU
            device.synchronize(model.device)
            times.append(device.now() - began)
            caches[model].truncate(context)
    medians = (median(times[1:]) for times in samples)  # the first round warms up
    # Take the running maximum, since only noise can make a wider pass look cheaper.
    return [
        dict(zip(widths, accumulate(islice(medians, len(widths)), max), strict=True))
        for _, widths in wanted
    ]


def extend_until_compute_bound(costs: Costs, target: Model) -> Costs:
    """Time ever wider passes while they are memory-bound, as on a GPU. A batch needs those."""
    seconds = dict(costs.target_seconds)
    widest = max(seconds)
    limit = min(MOST_TOKENS_TIMED, target.max_positions - 1)
    while seconds[widest] < MEMORY_BOUND_COST * seconds[1] and 2 * widest <= limit:
        k = 2 * widest - 1
        relative_cost = measure_costs(target, None, [k], repeats=2).verify_cost(k)
        seconds[2 * widest] = max(seconds[widest], relative_cost * seconds[1])
        widest *= 2
    return Costs(costs.draft_seconds, seconds)


# The marginal cost of verifying one more draft token, or of running one more draft pass. Costs are
# expressed in tokens: the extra seconds, times the recent tokens per second. That makes them
# comparable with gains. A draft token that is accepted with probability 0.3 gains 0.3 tokens, so it
# is worth verifying if its marginal cost is under 0.3.

# Before any step is seen, the throughput is that of PRIOR_PASSES passes at this speed-up.
PRIOR_SPEEDUP = 1.5
PRIOR_PASSES = 4
DECAY_PER_STEP = 0.96  # recent steps count most towards the throughput


class CostModel:
    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._batch_size = 0
        self._plain_pass_seconds = costs.target_seconds[1]
        self._recent_tokens = PRIOR_SPEEDUP * PRIOR_PASSES
        self._recent_seconds = self._plain_pass_seconds * PRIOR_PASSES
        self.set_batch_size(1)

    def set_batch_size(self, batch_size: int) -> None:
        """A larger batch is nearer to compute-bound, so each draft token costs more."""
        if batch_size == self._batch_size:
            return
        costs = self._costs.under_load(batch_size)
        self._batch_size = batch_size
        # The recent steps would have been slower or faster in the same proportion.
        self._recent_seconds *= costs.target_seconds[1] / self._plain_pass_seconds
        self._plain_pass_seconds = costs.target_seconds[1]
        self._draft_pass_seconds = costs.draft_seconds
        self._marginal_seconds = marginal_seconds(costs.target_seconds)

    @property
    def tokens_per_second(self) -> float:
        return self._recent_tokens / self._recent_seconds

    def draft_token_costs(self) -> list[float]:
        """The marginal cost of the first draft token in a target pass, the second, and so on."""
        return [self.tokens_per_second * seconds for seconds in self._marginal_seconds]

    def draft_pass_cost(self) -> float:
        return self.tokens_per_second * self._draft_pass_seconds

    def record_step(self, emitted: int, proposed: int, draft_passes: int) -> None:
        """A step's time is taken from `costs` and not from the clock, so a run can be repeated."""
        verification = self._plain_pass_seconds + sum(self._marginal_seconds[:proposed])
        drafting = draft_passes * self._draft_pass_seconds
        self._recent_tokens = DECAY_PER_STEP * self._recent_tokens + emitted
        self._recent_seconds = DECAY_PER_STEP * self._recent_seconds + verification + drafting


def marginal_seconds(pass_seconds: dict[int, float]) -> list[float]:
    """What each extra draft token adds to a pass: the slopes of the timings' lower convex hull.

    The hull makes them non-decreasing, so one noisy timing cannot stop the tree from growing.
    `pass_seconds` maps a number of tokens scored to the time of that pass.
    """
    marginal: list[float] = []
    tokens = 1
    while larger := [count for count in pass_seconds if count > tokens]:
        slope, next_corner = min(
            ((pass_seconds[count] - pass_seconds[tokens]) / (count - tokens), count)
            for count in larger
        )
        marginal += [max(0.0, slope)] * (next_corner - tokens)
        tokens = next_corner
    return marginal


PRIOR_WEIGHT = 2  # a source starts as if this many acceptances had been predicted, and happened
DECAY_PER_RECORD = 0.96
ACCEPTANCE_DECAY = 0.99


class AcceptanceCalibrator:
    """The ratio of observed to predicted acceptances, with recent ones weighted most.

    A source that predicts 0.8 and is accepted 40% of the time gets a `factor` of 0.5.
    """

    def __init__(self) -> None:
        self._observed = 0.0
        self._predicted = 0.0

    @property
    def factor(self) -> float:
        return (self._observed + PRIOR_WEIGHT) / (self._predicted + PRIOR_WEIGHT)

    def record(self, predicted_probability: float, accepted: bool) -> None:
        self.decay(DECAY_PER_RECORD)
        self._observed += accepted
        self._predicted += predicted_probability

    def decay(self, weight: float = ACCEPTANCE_DECAY) -> None:
        """Discount the record. An unused source's factor returns to 1, so it is tried again."""
        self._observed *= weight
        self._predicted *= weight
