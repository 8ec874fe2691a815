"""The figures of lesson 05."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from specdec_lab import Drafter, HierarchicalDrafter, ModelDrafter, ToyModel, generate, theory
from specdec_lab.course.toys import toy_tiers
from specdec_lab.course.viz.drawing import Box, Drawing, Text
from specdec_lab.course.viz.explorer import Explorer, Frame, slider, stepper
from specdec_lab.course.viz.tokens import (
    ToyCache,
    Word,
    draw_caches,
    greedy_words,
    quoted,
    verify_words,
    words,
)
from specdec_lab.tools.plotting import BLUE, GREEN, ORANGE, Picture, short_name
from specdec_lab.trace import Pass, Run, Step
from specdec_lab.verify import acceptance


def tiers_stepper() -> Explorer:
    return stepper(_three_cache_frames, still_frames=[2, 5, -2, -1])


def _three_cache_frames(k_small: int = 2, k_middle: int = 5) -> list[Frame]:
    """One round of the target, which holds several rounds of the middle tier."""
    small, middle, target = toy_tiers()
    text = words("the cat")
    caches = [ToyCache(f"{name} cache", text[:-1]) for name in ("small", "middle", "target")]
    small_cache, middle_cache, target_cache = caches
    frames = []

    def show(pending: list[Word], caption: str) -> None:
        frames.append(Frame(draw_caches(text + pending, caches, len(text)), caption))

    show([], f"The target asks the middle tier for {k_middle} draft tokens.")
    written: list[Word] = []
    while len(written) < k_middle:
        so_far = text + written
        drafted = greedy_words(small, so_far[-1].text, min(k_small, k_middle - len(written) - 1))
        small_cache.read(so_far + drafted[:-1])
        show(written + drafted, f"The small model drafts {quoted(drafted)} for the middle one.")

        marked, emitted = verify_words(middle, so_far[-1].text, drafted)
        middle_cache.read(so_far + marked)
        show(
            written + marked,
            f"The middle model verifies in one pass, and emits {quoted(emitted)}. The target has "
            "seen none of this yet.",
        )

        for cache in small_cache, middle_cache:
            cache.roll_back(len(so_far) + len(emitted) - 1)
        show(
            written + emitted,
            f"The lower caches roll back. The middle tier has {len(written + emitted)} of its "
            f"{k_middle} tokens, and keeps its own distribution m with each, to hand up as q.",
        )
        written += [Word(word.text) for word in emitted]

    marked, emitted = verify_words(target, text[-1].text, written)
    target_cache.read(text + marked)
    for cache in small_cache, middle_cache:
        cache.held[len(text) :] = marked[: len(cache.held) - len(text)]
    show(
        marked,
        "The target verifies all of them in one pass. It rejects a token that the middle model had "
        "accepted, so that cache is out of date too.",
    )
    text += emitted
    for cache in caches:
        cache.roll_back(len(text) - 1)
    show([], "The target emits, and every cache is cut to at most the text without its last token.")
    return frames


# A timeline of each model's forward passes in a hierarchy.

LEFT = 105  # the width of the models' names
AXIS = 600  # the length of the time axis
LANE = 27  # the height of one model's passes


def timeline(
    runs: Mapping[str, Sequence[Step]], costs: Mapping[str, float] | None = None
) -> Picture:
    """A lane for each model and a box for each pass, on one time axis.

    A box is as wide as its model's entry in `costs`, or else as the seconds that it took.
    """
    return _draw_timeline(runs, costs).figure()


def _draw_timeline(
    runs: Mapping[str, Sequence[Step]], costs: Mapping[str, float] | None = None
) -> Drawing:
    def duration(forward: Pass) -> float:
        return costs[forward.model] if costs else forward.seconds

    longest = max(sum(map(duration, _passes(steps))) for steps in runs.values())
    lanes = {name: _models(steps) for name, steps in runs.items()}
    colours = _colours(max(lanes.values(), key=len))
    drawing = Drawing(LANE * (sum(len(models) + 1.3 for models in lanes.values()) + 0.9))

    top = 0.0
    for name, steps in runs.items():
        drawing.add(Text(8, top + 15, name))
        lane_y = {model: top + LANE * lane for lane, model in enumerate(lanes[name], 1)}
        for model, y in lane_y.items():
            label = short_name(model).removeprefix("SmolLM2-")[:13]
            drawing.add(Text(LEFT - 8, y + LANE / 2, label, "right", size=12))
        x: float = LEFT
        for step in steps:
            for forward in step.passes:
                width = AXIS * duration(forward) / longest
                y = lane_y[forward.model]
                gap = min(1.5, width / 5)
                drawing.add(Box(x, y + 2, width - gap, LANE - 5, colours.get(forward.model, GREEN)))
                if forward is step.passes[-1] and width > 10:  # the target's
                    emitted = str(len(step.tokens))
                    drawing.add(Text(x + width / 2, y + 12, emitted, "center", "white", 11, True))
                x += width
        top += LANE * (len(lane_y) + 1.3)

    total = f"{longest:.1f} target passes" if costs else f"{longest:.1f} seconds"
    note = f"Time runs to the right: {total} in all. Each target pass shows the tokens it emitted."
    drawing.add(Text(LEFT, top + 9, note, size=11))
    return drawing


def _passes(steps: Sequence[Step]) -> list[Pass]:
    return [forward for step in steps for forward in step.passes]


def _models(steps: Sequence[Step]) -> list[str]:
    """The models' names from the target down. Within a step, the highest tier runs last."""

    def model_count(step: Step) -> int:
        return len({forward.model for forward in step.passes})

    # The step that uses the most models gives the most complete order.
    steps = sorted(steps, key=model_count, reverse=True)
    names = [forward.model for step in steps for forward in reversed(step.passes)]
    return list(dict.fromkeys(names))


def _colours(models: Sequence[str]) -> dict[str, str]:
    """Blue for the target, green for the middle tiers and orange for the lowest."""
    middle_tiers = [GREEN] * (len(models) - 2)
    return dict(zip(models, [BLUE, *middle_tiers, ORANGE], strict=False))


def timeline_explorer() -> Explorer:
    """One sampled run of each arrangement, beside its expected speed-up, which has no noise."""
    small, middle, target = toy_tiers()

    @lru_cache  # the costs change only the drawing
    def sample(lower: ToyModel, k: int, temperature: float, k_below: int | None = None) -> Run:
        drafter: Drafter = ModelDrafter(lower, k)
        if k_below is not None:
            drafter = HierarchicalDrafter(lower, ModelDrafter(small, k_below), k)
        return generate(
            target, "the", drafter=drafter, max_new_tokens=25, temperature=temperature, seed=0
        )

    def draw(
        k_small: int, k_middle: int, c_small: float, c_middle: float, temperature: float
    ) -> Drawing:
        def alpha(draft: ToyModel, verifier: ToyModel) -> float:
            return float(acceptance(verifier.table.log(), draft.table.log(), temperature).mean())

        tier = theory.tier_cost(
            k_middle, alpha(small, middle), k_small, c_small, lambda _: c_middle
        )
        arrangements = {  # who drafts for the target, the K under it, and the cost of a draft
            "Small alone": (small, None, k_middle * c_small),
            "Middle alone": (middle, None, k_middle * c_middle),
            "Small for middle": (middle, k_small, tier),
        }
        runs = {}
        for name, (draft, k_below, draft_cost) in arrangements.items():
            expected = theory.expected_tokens(alpha(draft, target), k_middle) / (draft_cost + 1)
            heading = f"{name}: {expected:.2f}x plain decoding, by the formula. One sample:"
            runs[heading] = sample(draft, k_middle, temperature, k_below).steps[1:]  # no prefill
        return _draw_timeline(runs, {"small": c_small, "middle": c_middle, "target": 1.0})

    controls = {
        "k_small": slider("K of small", 3, 0, 6),
        "k_middle": slider("K to the target", 6, 1, 8),
        "c_small": slider("c of small", 0.04, 0.02, 0.3, 0.02),
        "c_middle": slider("c of middle", 0.2, 0.05, 0.8, 0.05),
        "temperature": slider("temperature", 0, 0, 1.5, 0.1),
    }
    return Explorer(draw, controls)
