"""The figures of lesson 13."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate

from matplotlib.colors import LinearSegmentedColormap, LogNorm

from specdec_lab.course.viz.debugging import flowchart
from specdec_lab.course.viz.explorer import Explorer, dropdown
from specdec_lab.tools.bench.metrics import BASELINE, Figures, Row, by_task, figures
from specdec_lab.tools.bench.results import Results
from specdec_lab.tools.plotting import INK, Picture, clipped, literal
from specdec_lab.utils.files import DATA

# Every method on every task, from the recorded benchmarks and the reader's own.

RECORDED = {"1.7B": DATA / "methods-1.7b.json", "360M": DATA / "methods-360m.json"}
MEASURES = ("speed-up after prefill", "speed-up with prefill", "acceptance length")
SHADES = LinearSegmentedColormap.from_list("", ["#E89A5B", "white", "#56A6DB"])
Table = dict[str, dict[str, Figures]]  # a method -> a task -> its metrics


def method_chart(
    own: Mapping[str, Sequence[Row]] | None = None, measure: str = MEASURES[0]
) -> Picture:
    """A heat map of `measure`, with a line for each method and a column for each task.

    `own` maps a target's name to the reader's own benchmark rows, which go at the bottom.
    """
    if measure not in MEASURES:
        raise ValueError(f"Unknown measure {measure!r}. Choose from: {', '.join(MEASURES)}.")
    tables = [_recorded_table(target) for target in RECORDED]
    tables += [_table(target, rows) for target, rows in (own or {}).items()]
    lines = [
        (method, _values(metrics_by_task, measure))
        for table in tables
        for method, metrics_by_task in table.items()
    ]
    tasks = list(dict.fromkeys(task for _, values in lines for task in values))

    height = 1.15 + 0.27 * len(lines)
    figure = Picture(figsize=(8, height), dpi=90)
    axes = figure.add_axes((0.205, 0.3 / height, 0.79, 1 - 1.15 / height))
    cells = [[values.get(task, 1.0) for task in tasks] for _, values in lines]
    axes.pcolormesh(cells, cmap=SHADES, norm=LogNorm(1 / 3, 3), ec="white")
    axes.set(ylim=(len(lines), 0), xticks=[], yticks=[], frame_on=False)
    for column, task in enumerate(tasks):
        label = literal(task).replace(" ", "\n")
        axes.text(column + 0.5, -0.15, label, ha="center", va="bottom", size=7)
    for line, (method, values) in enumerate(lines):
        y = line + 0.68
        axes.text(-0.1, y, method, ha="right", size=9, parse_math=False)
        for task, value in values.items():
            column = tasks.index(task)
            weight = "bold" if column == 0 else "normal"
            axes.text(column + 0.5, y, f"{value:.2f}", ha="center", size=9, weight=weight)
    for table_end in accumulate(map(len, tables[:-1])):
        axes.axhline(table_end, color=INK, linewidth=1)

    title = f"{measure.capitalize()}, against each target's plain decoding"
    figure.text(0.01, 1 - 0.25 / height, title)
    note = "Recorded on two CPU cores, greedy, with two prompts a task."
    if own:
        note += " The last block is yours."
    figure.text(0.01, 0.08 / height, note, size=8)
    return figure


def methods_explorer() -> Explorer:
    return Explorer(method_chart, {"measure": dropdown("show", MEASURES)})


@cache
def _recorded_table(target: str) -> Table:
    return _table(target, Results.load(RECORDED[target]).rows)


def _table(target: str, rows: Sequence[Row]) -> Table:
    """Each method's metrics on all tasks together and on each one, the fastest method first."""

    def speed(method: str) -> float:
        return figures(rows, method).tokens_per_second or 0

    _, answers = rows[0]
    methods = [method for method in answers if method != BASELINE]
    rows_by_task = {"all": list(rows), **by_task(rows)}
    table = {}
    for method in sorted(methods, key=speed, reverse=True):
        label = f"{clipped(method, 14)} ({clipped(target, 9)})"
        table[label] = {
            task: figures(task_rows, method) for task, task_rows in rows_by_task.items()
        }
    return table


def _values(metrics_by_task: dict[str, Figures], measure: str) -> dict[str, float]:
    """`measure` for each task that has a value for it."""
    values = {task: _value(metrics, measure) for task, metrics in metrics_by_task.items()}
    return {task: value for task, value in values.items() if value}


def _value(metrics: Figures, measure: str) -> float | None:
    if measure == "acceptance length":
        return metrics.tokens_per_pass
    with_prefill = measure == "speed-up with prefill"
    speedup = metrics.speedup if with_prefill else metrics.speedup_after_prefill
    return speedup.value if speedup else None


DEPLOYMENT = [
    (
        "Take a sample of real prompts, and split it in two",
        "Half to choose with, and half held out",
        "Acceptance depends on the text, so nobody else's prompts will do.",
    ),
    (
        "The target answers each prompt once. Each draft reads the answers.",
        "A hit or a miss at every token",
        "Lossless speculation does not change the text, so one answer serves every draft and K.",
    ),
    (
        "Replay each draft at each K, and put in the cost of each pass",
        "An expected speed-up for every setting",
        "The counts of passes hold on any hardware. The costs are timed at your concurrency.",
    ),
    (
        "Race the best setting against plain decoding on the held-out half",
        "Speculation on, or off",
        "The best of many settings is partly lucky, so it must prove itself on other prompts.",
    ),
    (
        "Start the engine with that setting, and measure it under load",
        "TTFT, TPOT and throughput",
        "An engine's kernels have other costs than ours, so the running server has the last word.",
    ),
]


def deployment_stepper() -> Explorer:
    return flowchart(DEPLOYMENT, across="gives", down="")
