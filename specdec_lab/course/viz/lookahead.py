"""The figures of lesson 06."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from typing import Any

from torch import Tensor

from specdec_lab import Draft, Model, generate, make_drafter
from specdec_lab.course.recording import RecordedTarget, load_survey
from specdec_lab.course.toys import toy_pair
from specdec_lab.course.viz.drawing import CHIP_HEIGHT, WIDTH, Box, Drawing, Line, Text
from specdec_lab.course.viz.explorer import (
    Explorer,
    Frame,
    add_step_buttons,
    dropdown,
    slider,
    stepper,
)
from specdec_lab.course.viz.tokens import (
    CHIP,
    LEFT,
    PITCH,
    Spell,
    draw_strip,
    greedy_word,
    middle_of,
    run_html,
    run_summary,
    token_figure,
    token_label,
    words,
)
from specdec_lab.drafters.lookahead import lay_out
from specdec_lab.models.cache import Cache
from specdec_lab.tools.plotting import (
    BLUE,
    DARK_GREEN,
    DARK_GREY,
    DARK_ORANGE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    Picture,
)
from specdec_lab.trace import Kind, Run

# Drafting by copying from the text.

TEXT = words("dog sat on a mat . cat sat on")
N = 2
K = 3
MATCH = 1  # where the text's last N words occurred before
CAPTIONS = [
    f"Take the last n = {N} tokens of the text.",
    "Search backwards for an earlier place where they occur.",
    f"Copy the K = {K} tokens that followed there. They are the draft, and no model has run.",
]


def lookup_stepper() -> Explorer:
    return stepper([Frame(_draw_lookup(step), text) for step, text in enumerate(CAPTIONS)])


def _draw_lookup(step: int) -> Drawing:
    drawing = Drawing(104)
    copied = TEXT[MATCH + N : MATCH + N + K] if step == 2 else []
    draw_strip(drawing, 40, "text + draft", TEXT + copied)

    def underline(start: int, length: int, name: str, colour: str) -> None:
        x = LEFT + PITCH * start
        drawing.add(Box(x, 68, PITCH * length - 4, 3, colour))
        drawing.add(Text(x + PITCH * length / 2, 84, name, "center", colour, size=12))

    underline(len(TEXT) - N, N, "last n-gram", BLUE)
    if step >= 1:
        underline(MATCH, N, "match", BLUE)
    if copied:
        underline(MATCH + N, K, "what followed", DARK_ORANGE)
        underline(len(TEXT), K, "draft tokens", DARK_ORANGE)
        source = middle_of(MATCH + N + K // 2)
        copy = middle_of(len(TEXT) + K // 2)
        drawing.arrow((source, 38), (source, 14), (copy, 14), (copy, 38), colour=DARK_ORANGE)
    return drawing


# Model-free drafters, run against a toy or a recording.

Example = tuple[Model, Run, str]  # the target, its run, and a note on where the text came from


def toy_lookup_explorer(target: Model, prompt: str) -> Explorer:
    def make_example(method: str, k: int, temperature: float) -> Example:
        drafter = make_drafter(method, target, k=k)
        run = generate(
            target, prompt, drafter=drafter, max_new_tokens=36, temperature=temperature, seed=0
        )
        ceiling = 1.0
        if temperature > 0:
            probs = (target.score(target.encode(prompt)) / temperature).softmax(-1)
            ceiling = float(probs.amax(-1).mean())
        note = (
            f"One noisy sample. Exactly: the likeliest token has p = {ceiling:.0%} on average over "
            "the prompt, and no copied token does better."
        )
        return target, run, note

    controls = {
        "method": dropdown("method", ["ngram", "suffix", "lookahead"]),
        "k": slider("K", 3, 0, 8),
        "temperature": slider("temperature", 0.3, 0, 1.5, 0.1),
    }
    return _token_explorer(make_example, controls)


def lookup_explorer() -> Explorer:
    """Lookup drafters on a real model's recorded answers."""
    answers = {}  # by task and number, as in "code editing 2"
    task_counts = Counter[str]()
    for surveyed in load_survey():
        task_counts[surveyed.task] += 1
        answers[f"{surveyed.task} {task_counts[surveyed.task]}"] = surveyed

    def make_example(name: str, method: str, k: int) -> Example:
        target = RecordedTarget(answers[name])
        length = len(answers[name].answer)
        method, _, asked_again = method.partition(", ")
        drafter = make_drafter(method, target, k=k)
        if asked_again:  # a first run puts the answer in the store
            drafter = make_drafter(method, target, k=k, shared=True)
            generate(target, target.prompt, drafter=drafter, max_new_tokens=length)
        run = generate(target, target.prompt, drafter=drafter, max_new_tokens=length)
        return target, run, f"A recording of {target.name}, greedy."

    names = sorted(answers)
    controls = {
        "name": dropdown("answer", names, index=names.index("code editing 2")),
        "method": dropdown("method", ["ngram", "suffix", "suffix, asked again"]),
        "k": slider("K", 9, 0, 16),
    }
    return _token_explorer(make_example, controls)


def _token_explorer(make_example: Callable[..., Example], controls: dict[str, Any]) -> Explorer:
    def draw(**values: Any) -> str:
        target, run, source = make_example(**values)
        return run_html(run, target.spell, source)

    def draw_still(**values: Any) -> Picture:
        target, run, source = make_example(**values)
        title = f"{values['method']}, K = {values['k']}: {run_summary(run)}"
        return token_figure(run.steps, target.spell, title, note=source)

    return Explorer(draw, controls, draw_still)


# Jacobi iteration as it converges.

JACOBI_LEFT = 84  # the width of the captions
LINE = 29


def _draw_iterates(iterates: Sequence[Sequence[int]], spell: Spell, passes: int) -> Drawing:
    """The first `passes` of `iterates`. The last is the fixed point, which is the greedy text."""
    fixed_point = iterates[-1]
    shown = iterates[: passes + 1]
    pitch = (WIDTH - JACOBI_LEFT - 4) / len(iterates[0])
    drawing = Drawing(LINE * len(iterates) + 48)
    for line, iterate in enumerate(shown):
        y = 6 + LINE * line
        drawing.add(Text(8, y + 12, f"pass {line}" if line else "start", size=12))
        for position, token in enumerate(iterate):
            kind: Kind = "plain"
            if iterate[: position + 1] == fixed_point[: position + 1]:
                kind = "accepted"
            elif token == fixed_point[position]:
                kind = "corrected"
            drawing.chip(
                JACOBI_LEFT + position * pitch, y, token_label(spell(token)), kind, pitch - 4
            )

    legend_y = drawing.height - 30
    drawing.chip(JACOBI_LEFT, legend_y, "correct prefix", "accepted", 120)
    drawing.chip(JACOBI_LEFT + 130, legend_y, "correct after a wrong token", "corrected", 215)
    drawing.chip(JACOBI_LEFT + 355, legend_y, "wrong", "plain", 60)
    return drawing


def jacobi_explorer(iterates: Sequence[Sequence[int]], spell: Spell) -> Explorer:
    last = len(iterates) - 1
    passes = slider("passes", last, 0, last)
    explorer = Explorer(lambda passes: _draw_iterates(iterates, spell, passes), {"passes": passes})
    add_step_buttons(explorer, passes, milliseconds=700)
    return explorer


# Lookahead decoding's window, before and after a pass.

Window = list[list[str]]  # (levels, W)
WINDOW = [["the", "dog", "sat"], ["cat", "sat", "on"]]
LEVELS = len(WINDOW)
BY_POSITION_X = 90
AS_STORED_X = 396
POOL_X = 590
WINDOW_PITCH = 54
TOP = 54
WINDOW_LINE = 48


def window_stepper() -> Explorer:
    target, _ = toy_pair()
    newest = [greedy_word(target, word) for word in WINDOW[-1]]
    grown = [*WINDOW, newest]
    ngrams = [" ".join(column) for column in zip(*grown, strict=True)]
    frames = [
        Frame(
            _draw(WINDOW),
            'Before the pass, with W = 3 and N = 3. The text ends in "the", which is also the '
            "window's first token. Each level starts one position later than the level above. So "
            "a diagonal on the left is a column of the array on the right.",
        ),
        Frame(
            _draw(WINDOW, outlined={(0, 0), (0, 1), (1, 1)}),
            'In the pass, the "sat" of level 1 attends to the outlined tokens: level 0 up to its '
            'column, and then its own column. To the model it ends the text "… the dog sat".',
        ),
        Frame(
            _draw(grown),
            "After the pass. The target's choice after each token of the last level makes a new "
            "level (blue). That is one step of Jacobi iteration, for all three columns at once.",
        ),
        Frame(
            _draw(grown, ngrams),
            "Each column now has N = 3 tokens. It goes into the pool as an n-gram, filed under "
            "its first token.",
        ),
        Frame(
            _draw(grown[1:], ngrams, first_position=1),
            'The pass also emitted the text\'s next token, "cat". The oldest level is dropped, and '
            'that token is put in the first place. Whenever the text ends in "sat", the pool will '
            'offer "on a" as draft tokens.',
        ),
    ]
    return stepper(frames, still_frames=range(5))


def _draw(
    window: Window,
    pool: Collection[str] = (),
    outlined: Collection[tuple[int, int]] = (),  # (level, column)
    first_position: int = 0,
) -> Drawing:
    drawing = Drawing(TOP + WINDOW_LINE * LEVELS + 34)
    for x, heading in (BY_POSITION_X, "by position"), (AS_STORED_X, "as stored"), (POOL_X, "pool"):
        drawing.add(Text(x, 14, heading, size=14))
    for position in range(len(WINDOW[0]) + LEVELS):
        middle = BY_POSITION_X + WINDOW_PITCH * position + CHIP / 2
        drawing.note(middle, 40, f"t + {position}" if position else "t", "center")

    for level, tokens in enumerate(window):
        y = TOP + WINDOW_LINE * level
        drawing.add(Text(10, y + CHIP_HEIGHT / 2, f"level {level}"))
        kind: Kind = "corrected" if level == LEVELS else "plain"
        for left, shift in (
            (BY_POSITION_X + WINDOW_PITCH * first_position, WINDOW_PITCH),
            (AS_STORED_X, 0),
        ):
            for column, token in enumerate(tokens):
                x = left + WINDOW_PITCH * column + shift * level
                if (level, column) in outlined:
                    drawing.add(Box(x - 3, y - 3, CHIP + 6, CHIP_HEIGHT + 6, ORANGE))
                drawing.chip(x, y, token, kind, CHIP)
                if level:
                    above = (x + CHIP / 2 - shift * 0.8, y - WINDOW_LINE + CHIP_HEIGHT + 3)
                    drawing.arrow(above, (x + CHIP / 2 - shift * 0.2, y - 3), colour=BLUE)
    for line, ngram in enumerate(pool):
        first, rest = ngram.split(maxsplit=1)
        drawing.add(Text(POOL_X, TOP + 12 + 26 * line, f"{first} → {rest}", monospace=True))
    return drawing


# The attention mask of a lookahead pass.

MASK_LEFT = 30
MASK_TOP = 34
SIDE = 330


def mask_of(draft: Draft) -> Tensor:
    """The tree attention mask, (1 + nodes, 1 + nodes): 1 where a row attends to a column.

    The root comes first.
    """
    parent_slots = [-1, *(node.parent + 1 for node in draft.nodes)]
    cache = Cache(None)
    cache.append([0, *draft.tokens], parent_slots)
    return cache.mask(0).int()


def _draw_mask(window: int, n: int, candidates: int) -> Drawing:
    window_rows = [[0] * window] * (n - 1)
    ngrams = [[token] * (n - 1) for token in range(candidates)]  # distinct, so they share no node
    cells = mask_of(lay_out(window_rows, ngrams))
    token_count = len(cells)
    window_tokens = window * (n - 1)
    colours = [None, BLUE, GREEN, GREY]  # masked, window, n-grams, the text's last token
    cells[window_tokens:] *= 2
    cells[:, 0] = 3

    drawing = Drawing(MASK_TOP + SIDE + 30)
    drawing.add(Text(MASK_LEFT, 16, f"(W + G)(N - 1) = {token_count} tokens in one pass", size=14))
    cell = SIDE / token_count
    for query, keys in enumerate(cells.tolist()):
        x: float = MASK_LEFT
        for value, run in groupby(keys):  # one box for each run of equal cells keeps the SVG light
            width = cell * len(list(run))
            if colour := colours[value]:
                drawing.add(Box(x, MASK_TOP + query * cell, width, cell, colour, colour))
            x += width
    for start in *range(window, window_tokens, window), *range(window_tokens, token_count, n - 1):
        offset = start * cell
        drawing.add(
            Line([(MASK_LEFT, MASK_TOP + offset), (MASK_LEFT + SIDE, MASK_TOP + offset)], "#CCCCCC")
        )
        drawing.add(
            Line([(MASK_LEFT + offset, MASK_TOP), (MASK_LEFT + offset, MASK_TOP + SIDE)], "#CCCCCC")
        )
    drawing.add(Box(MASK_LEFT, MASK_TOP, SIDE, SIDE, "none", INK))
    drawing.add(
        Text(MASK_LEFT, MASK_TOP + SIDE + 15, "Each row's token attends to the filled columns.")
    )

    def note(y: float, colour: str, *lines: str) -> None:
        drawing.add(*(Text(390, y + 19 * i, line, colour=colour) for i, line in enumerate(lines)))

    note(
        50,
        DARK_GREY,
        "First column: the text's last token.",
        "All attend to it, and to the cached text.",
    )
    note(
        130,
        BLUE,
        f"Top: the window, {n - 1} × {window}.",
        "Each attends to the oldest level up to",
        "its column, then to its own column.",
    )
    note(
        240,
        DARK_GREEN,
        f"Bottom: {candidates} × {n - 1} draft tokens to verify.",
        "Each n-gram attends only to itself.",
    )
    note(330, INK, f"The pass can emit up to N = {n} tokens.")
    return drawing


def mask_explorer() -> Explorer:
    controls = {
        "window": slider("W", 4, 1, 10),
        "n": slider("N", 4, 2, 6),
        "candidates": slider("G", 2, 1, 10),
    }
    return Explorer(_draw_mask, controls)
