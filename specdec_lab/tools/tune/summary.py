"""The advice in words and tables, for the terminal and for the report alike."""

from collections import defaultdict
from textwrap import TextWrapper

from specdec_lab.tools.tables import markdown_table
from specdec_lab.tools.tune.advice import Advice
from specdec_lab.tools.tune.compatibility import BYTES_PER_VALUE
from specdec_lab.tools.tune.cost_model import Speedup
from specdec_lab.tools.tune.plan import CARDS
from specdec_lab.tools.tune.verdict import MIN_SPEEDUP, verdict_on
from specdec_lab.trace import Counts

Table = tuple[list[str], list[list[str]]]  # the header and the rows


def summary(advice: Advice) -> str:
    sections = [
        f"{advice.study.target.name}: {advice.study.plan}",
        _wrap([headline(advice), *reasons(advice)]),
        markdown_table(*drafter_table(advice)),
        markdown_table(*prediction_table(advice)),
        _wrap(advice.notes, bullet="- "),
    ]
    return "\n\n".join(sections)


def headline(advice: Advice) -> str:
    return verdict_on(advice).headline


def reasons(advice: Advice) -> list[str]:
    study = advice.study
    plan = study.plan
    check = advice.check
    if check is None:
        return [
            f"{plan.engine.title} speculates for only one request at a time. At a concurrency of "
            f"{plan.concurrency}, batch plainly or choose another engine."
        ]
    best = advice.candidate
    speedup = study.speedups(plan.card)[best]
    tuning = _acceptance(study.counts(best), f"{len(study.counts_by_answer[best])} of the prompts")
    held_out = _acceptance(check.counts, f"{check.prompts} more")
    if advice.speedup_range:
        where = f" on {plan.card.name}" if plan.card else ""
        top = "a roofline's, which no engine reaches" if plan.card else "our decoder's"
        lines = [
            f"It had {tuning}, and {held_out}.",
            f"Predicted for {plan.engine.title}{where}: about {_range(advice.speedup_range)}, "
            f"depending on its own costs, which were not timed. The top of that range is {top}.",
        ]
    else:
        lines = [
            f"Expected: {_speedup(speedup)}, from {tuning}.",
            f"Held out ({_how_checked(advice)}): {_speedup(check.speedup)}, from {held_out}.",
        ]
    if advice.verdict != "on":
        lines.insert(0, f"The best setting is {best}. It must reach {MIN_SPEEDUP}x on both halves.")
    return lines


def _how_checked(advice: Advice) -> str:
    study = advice.study
    if study.engine_costs:
        return f"timed on {study.plan.engine.title}"
    return "timed" if advice.check and advice.check.timed else "estimated, not timed"


def drafter_table(advice: Advice) -> Table:
    """Each drafter at its best K, the fastest first."""
    study = advice.study
    speedups = study.speedups(study.plan.card)
    rows: dict[str, list[str]] = {}
    for setting in study.ranking(study.plan.card):
        if setting.source not in rows:
            acceptance = _acceptance_cells(study.counts(setting))
            bounds = study.speedup_range(setting, study.plan.card)
            speedup = _range(bounds) if bounds else f"{speedups[setting].overall:.2f}x"
            rows[setting.source] = [setting.source, str(setting.k), *acceptance, speedup]
    last_column = "predicted" if study.is_prediction else "expected"
    return ["drafter", "K", "alpha", "acceptance length", last_column], list(rows.values())


def task_table(advice: Advice) -> Table:
    """The best setting on each task."""
    study = advice.study
    best = advice.candidate
    totals: dict[str, Counts] = defaultdict(Counts)
    for task, counts in study.counts_by_answer[best]:
        totals[task] += counts
    rows = [[task, str(total.tokens), *_acceptance_cells(total)] for task, total in totals.items()]
    return ["task", "tokens", "alpha", "acceptance length"], rows


def prediction_table(advice: Advice) -> Table:
    """The acceptance measured here, with each card's roofline (lesson 07)."""
    study = advice.study
    plan = study.plan
    cards = {plan.card.name: plan.card} | CARDS if plan.card else CARDS
    cached_tokens = plan.concurrency * study.max_length
    rows = []
    for name, card in cards.items():
        if not plan.engine.runs_on(name):
            rows.append([name, f"{plan.engine.title} does not run on it", "-", "-"])
            continue
        best, speedup = study.best(card)
        bounds = study.speedup_range(best, card)
        pays = speedup.overall >= MIN_SPEEDUP and advice.check is not None
        models = study.models(best if pays else None)
        needed_gb = sum(model.memory_gb(cached_tokens, plan) for model in models)
        rows.append(
            [
                name if plan.total_gpus == 1 else f"{plan.total_gpus} × {name}",
                str(best) if pays else "off",
                _range(bounds) if pays and bounds else "-",
                "yes" if needed_gb <= plan.total_gpus * card.memory_gb else "no",
            ]
        )
    return ["a prediction for", "best setting", "speed-up", "fits"], rows


def calculator_call(advice: Advice) -> str:
    study = advice.study
    best = advice.candidate
    drafter = study.drafts[best.draft] if best.draft else best.head
    draft_parameters = drafter.parameters if drafter else 0
    return (
        f"viz.calculator(alpha={round(study.counts(best).alpha, 2)}, "
        f"target={round(study.target.parameters / 1e9, 3)}, "
        f"draft={round(draft_parameters / 1e9, 3)}, "
        f"bytes_each={BYTES_PER_VALUE}, batch={study.plan.concurrency})"
    )


def _speedup(speedup: Speedup) -> str:
    return f"{speedup.overall:.2f}x ({speedup.after_prefill:.2f}x after prefill)"


def _range(bounds: tuple[float, float]) -> str:
    low, high = bounds
    return f"{low:.1f}x to {high:.1f}x"


def _acceptance(counts: Counts, prompts: str) -> str:
    length = counts.tokens_per_pass
    return f"an acceptance length of {length:.2f} on {prompts} ({counts.tokens} tokens)"


def _acceptance_cells(counts: Counts) -> list[str]:
    return [f"{counts.alpha:.2f}", f"{counts.tokens_per_pass:.2f}"]


def _wrap(paragraphs: list[str], bullet: str = "") -> str:
    wrapper = TextWrapper(
        width=100,
        initial_indent=bullet,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return "\n".join(map(wrapper.fill, paragraphs))
