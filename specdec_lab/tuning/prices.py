"""What passes cost, here or on other hardware, and from that what a setting should gain."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from specdec_lab import theory
from specdec_lab.costs import CONTEXT, measure_costs
from specdec_lab.models.base import Model
from specdec_lab.tuning.engines import LARGEST_K, Setting
from specdec_lab.tuning.fitness import Facts
from specdec_lab.tuning.plan import Card, Plan
from specdec_lab.tuning.replay import Tally

WIDTHS = (1, 2, 3, 4, 5, 6, 7, 9, 12, 16, 24, 32, 64, 128, 256, 512)


@dataclass(frozen=True)
class Curve:
    """One model's seconds."""

    step: Callable[[float], float]  # for a pass of so many rows
    read: Callable[[float], float]  # for so many tokens of prompts


@dataclass(frozen=True)
class Gain:
    after_prefill: float
    overall: float  # with the wait for the prompt, which is what decides


@dataclass(frozen=True)
class Shape:
    """The mean request, in tokens."""

    prompt: float
    answer: float

    def gain(self, plain: tuple[float, float], speculative: tuple[float, float]) -> Gain:
        """Each is the seconds until the first token, and for each token after it."""
        slow, fast = (first + (self.answer - 1) * each for first, each in (plain, speculative))
        return Gain(plain[1] / speculative[1], slow / fast)


@dataclass(frozen=True)
class Prices:
    target: Curve
    drafts: dict[str, Curve]

    def gain(self, setting: Setting, tally: Tally, shape: Shape, concurrency: int) -> Gain:
        """Lesson 02's formula, with counted tokens a pass and lesson 10's shared rows."""
        sent = tally.proposed / max(1, tally.passes)
        others, guessing = (concurrency - 1) * (1 + sent), sent / setting.k
        step = guessing * self.target.step(others + 1 + setting.k)
        step += (1 - guessing) * self.target.step(others + 1)
        prefill, reading = self.target.read(concurrency * shape.prompt), 0.0
        if setting.draft:
            draft = self.drafts[setting.draft]
            step += sent * draft.step(concurrency)
            reading = draft.read(concurrency * shape.prompt)
        each = step / tally.tokens_per_pass + reading / (shape.answer - 1)
        return shape.gain((prefill, self.target.step(concurrency)), (prefill, each))


def predicted_prices(target: Facts, drafts: dict[str, Facts], plan: Plan, card: Card) -> Prices:
    """Lesson 07's calculator. It leaves out attention, and the traffic between cards."""
    ways, engine = plan.cards if plan.engine.splits_layers else 1, plan.engine

    def curve(model: Facts, bytes_each: float) -> Curve:
        rates = {"gigabytes": ways * card.gigabytes, "teraflops": ways * card.teraflops}
        seconds = partial(theory.pass_seconds, model.parameters / 1e9, bytes_each=bytes_each)
        roofline = partial(seconds, **rates, overhead=engine.overhead)
        return Curve(roofline, roofline)

    small = {name: curve(each, 1 if engine.int8_draft else 2) for name, each in drafts.items()}
    return Prices(curve(target, 2), small)


def measure_prices(
    target: Model, drafts: dict[str, Model], concurrency: int, prompt: int, seconds: float
) -> Prices:
    """Timed in about `seconds`, or the least that will do. The target has most of them."""
    share = seconds / (4 + len(drafts))
    big = _time_curve(target, concurrency * (LARGEST_K + 1), prompt, 4 * share)
    return Prices(big, {n: _time_curve(x, concurrency, prompt, share) for n, x in drafts.items()})


def _time_curve(model: Model, rows: int, prompt: int, seconds: float) -> Curve:
    """A rough timing says how long a prompt, and how many widths, there is time for."""
    deadline, wide = perf_counter() + seconds, min(16, model.max_positions - 1)
    rough = measure_costs(model, None, [wide - 1], repeats=1, context=1).pass_seconds
    affordable = int((deadline - perf_counter()) / 6 / rough(wide) * wide)
    context = min(max(CONTEXT, min(prompt, affordable)), model.max_positions)
    began = perf_counter()
    model.score([0] * context, last=1)
    reading = perf_counter() - began

    left = deadline - perf_counter() - reading  # the passes are timed after such a prompt too
    widths = [n for n in WIDTHS if n < min(2 * rows, model.max_positions)]
    while len(widths) > 2 and 3 * sum(map(rough, widths)) > left:
        widths.pop(-1 if widths[-1] > wide else len(widths) // 2)
    step, rounds = rough, int(left / sum(map(rough, widths)))
    if rounds >= 2:
        step = measure_costs(
            model, None, [n - 1 for n in widths], min(7, rounds - 1), context
        ).pass_seconds
    return Curve(step, lambda tokens: max(step(1), reading * tokens / context))
