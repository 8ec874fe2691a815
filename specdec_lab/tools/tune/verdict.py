"""On, off or inconclusive: what the evidence of `tune` allows it to say, and why."""

from typing import TYPE_CHECKING, Literal, NamedTuple

from specdec_lab.tools.tune.plan import CARDS

if TYPE_CHECKING:
    from specdec_lab.tools.tune.advice import Advice

MIN_SPEEDUP = 1.05  # a smaller one is within the noise, and not worth a second model
MIN_TOKENS = 100  # in each half; from fewer, an acceptance rate is known to about 0.1 at best

Kind = Literal["on", "off", "inconclusive"]


class Verdict(NamedTuple):
    kind: Kind
    headline: str


def verdict_on(advice: "Advice") -> Verdict:
    study = advice.study
    plan = study.plan
    if advice.check is None:
        return Verdict("off", "Speculation won't pay. Leave it off.")

    tokens = min(study.counts(advice.candidate).tokens, advice.check.counts.tokens)
    if tokens < MIN_TOKENS:
        return _inconclusive(
            f"one half of the prompts gave only {tokens} tokens, and {MIN_TOKENS} are needed. Give "
            "a larger budget, more prompts, or longer answers."
        )
    low, high = advice.speedup_range or (MIN_SPEEDUP, None)
    if advice.setting and high and low >= MIN_SPEEDUP:
        gain = f"{low:.1f}x to {high:.1f}x"
        return Verdict("on", f"A prediction: speculation will gain {gain}, with {advice.setting}.")
    if advice.setting and low >= MIN_SPEEDUP:
        return Verdict("on", f"Turn speculation on: {advice.setting}.")
    if advice.setting:
        return _inconclusive(f"it depends on {plan.engine.title}'s own costs. Time it there.")
    if advice.check.timed and advice.check.speedup.overall >= MIN_SPEEDUP:
        return _inconclusive(
            f"{advice.candidate} gained on the held-out prompts, and was not expected to. Give a "
            "larger budget, or more prompts."
        )

    timed_on_a_cpu = study.device_type == "cpu" and not (plan.card or study.engine_costs)
    cards = [card for card in CARDS.values() if plan.engine.runs_on(card.name)]
    gains = [card.name for card in cards if study.best(card)[1].overall >= MIN_SPEEDUP]
    if timed_on_a_cpu and gains:
        return _inconclusive(
            f"there is no gain on this CPU, but one is predicted for: {', '.join(gains)}. Tune on "
            "the machine that will serve, or give --hardware."
        )
    if study.is_prediction:
        return Verdict("off", "A prediction: speculation won't pay.")
    return Verdict("off", "Speculation won't pay. Leave it off.")


def _inconclusive(reason: str) -> Verdict:
    return Verdict("inconclusive", f"Inconclusive: {reason}")
