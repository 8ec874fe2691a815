"""The report: one HTML file that loads nothing else, and holds no prompt or answer."""

from base64 import b64encode
from collections import defaultdict
from html import escape

from specdec_lab.tools.plotting.lines import lines
from specdec_lab.tools.plotting.style import Picture
from specdec_lab.tools.tables import html_table
from specdec_lab.tools.tune import summary
from specdec_lab.tools.tune.advice import Advice
from specdec_lab.tools.tune.engines import ENGINES

STYLE = """
:root { color-scheme: light dark }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 52rem; margin: 2rem auto; padding: 0 1rem;
       overflow-wrap: anywhere }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { text-align: left; padding: .2rem 1.2rem .2rem 0; border-bottom: 1px solid #8886;
         overflow-wrap: normal }
pre { background: #8882; padding: .8rem; white-space: pre-wrap; font-size: 13px }
h1 { font-size: 1.3rem }
h2 { font-size: 1.15rem; margin-top: 2rem }
img { max-width: 100% }
summary { cursor: pointer }
"""


def picture(advice: Advice) -> Picture:
    plan = advice.study.plan
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for setting, speedup in advice.study.speedups(plan.card).items():
        label = (
            setting.source
            if len(setting.source) < 60
            else f"{setting.method} …{setting.source[-50:]}"
        )
        curves[label][setting.k] = speedup.overall
    if plan.card:
        title = f"A prediction for {plan.card.name}: the top of the range"
    elif advice.study.is_prediction:
        title = "With our decoder's costs, which is the top of the range"
    else:
        title = f"Expected in {plan.engine.title}"
    return lines(curves, "K", "speed-up, prefill included", title, level=1)


def page(advice: Advice) -> str:
    study = advice.study
    plan = study.plan
    image = b64encode(picture(advice)._repr_png_()).decode()
    other_engines = [
        f"<details><summary>{escape(engine.title)} {engine.version}</summary>"
        f"{_tag('pre', advice.config(name, candidate=True))}</details>"
        for name, engine in ENGINES.items()
        if name != plan.engine_name
    ]
    notes = "".join(_tag("li", note) for note in advice.notes)
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        _tag("title", f"specdec-lab tune: {study.target.name}"),
        f"<style>{STYLE}</style></head><body>",
        _tag("h1", summary.headline(advice)),
        _tag("p", f"{study.target.name}: {plan}."),
        *(_tag("p", line) for line in summary.reasons(advice)),
        f"<ul>{notes}</ul>",
        _tag("h2", f"The best candidate, for {plan.engine.title} {plan.engine.version}"),
        _tag("pre", advice.config(candidate=True)),
        _tag("p", "The same choice on other engines, which were not tuned for:"),
        *other_engines,
        _tag("p", "To compare it with plain decoding, paste this into bash or zsh:"),
        _tag("pre", advice.comparison()),
        _tag("h2", "What was tried"),
        f'<img alt="The speed-up of each drafter at each K" src="data:image/png;base64,{image}">',
        html_table(*summary.drafter_table(advice)),
        _tag("h2", "The best setting, by task"),
        html_table(*summary.task_table(advice)),
        _tag("h2", "Other hardware: a prediction"),
        _tag("p", _about_predictions(plan.engine.overhead_ms)),
        html_table(*summary.prediction_table(advice)),
        _tag("p", "To move the sliders yourself, in lesson 07 or 13:"),
        _tag("pre", summary.calculator_call(advice)),
        _tag("h2", f"Measured in {advice.seconds:.0f} seconds on"),
        html_table([], advice.machine.items()),
        "</body></html>\n",
    ]
    return "\n".join(parts)


def _about_predictions(overhead_ms: float) -> str:
    return (
        "Acceptance carries over to other hardware, and timings do not. These rows put the "
        f"acceptance into a roofline with each card's quoted rates and {overhead_ms:g} ms of "
        "overhead a pass. They leave out attention and the traffic between cards. Nothing here "
        "was timed."
    )


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"
