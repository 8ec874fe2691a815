"""Draw the README's animation from the recordings: `python -m scripts.readme_picture`."""

from collections.abc import Sequence
from pathlib import Path

from specdec_lab.course.recording import Recording, load_recordings
from specdec_lab.course.viz.drawing import CHIP_CHARACTER, WIDTH, Box, Drawing, Text
from specdec_lab.tools.plotting import DARK_GREY, LOOKS, short_name
from specdec_lab.trace import Step

OUT = Path(__file__).parents[1] / "docs" / "tokens.svg"
K = 3
PASSES = 12
SECONDS_A_PASS = 0.7
PAUSE_PASSES = 6  # before it starts again
LINE = 28
HEIGHT = 212


def draw_lane(frames: list[Drawing], recording: Recording, steps: Sequence[Step], top: int) -> None:
    """Frame i gets the tokens of pass i."""
    x = 10.0
    y = top
    for frame, step in zip(frames, steps, strict=False):
        for verdict in step.verdicts:
            label = recording.spell(verdict.token)
            width = CHIP_CHARACTER * (len(label.strip()) + len(LOOKS[verdict.kind].prefix)) + 9
            if x + width > WIDTH - 10:
                x = 10
                y += LINE
            frame.chip(x, y, label, verdict.kind, width)
            x += width + 2
        x += 8


def background(recording: Recording) -> Drawing:
    drawing = Drawing(HEIGHT, [Box(0, 0, WIDTH, HEIGHT, "white")])
    drawing.add(Text(10, 14, "Plain decoding: one token for each pass of the model", bold=True))
    drawing.add(Text(10, 72, f"Speculative decoding: the same {PASSES} passes", bold=True))
    for index, kind in enumerate(kind for kind in LOOKS if kind != "plain"):
        drawing.chip(10 + 92 * index, HEIGHT - 30, kind, kind, 88)
    source = f"A recording of {short_name(recording.target)}"
    drawing.add(Text(WIDTH - 10, HEIGHT - 18, source, "right", DARK_GREY, size=11))
    return drawing


def animated(frame: Drawing, index: int) -> str:
    """Hidden until its turn. A viewer that cannot animate shows every frame."""
    period = 1 + PASSES + PAUSE_PASSES
    timing = f'keyTimes="0;{(1 + index) / period:.3f}" dur="{period * SECONDS_A_PASS:.1f}s"'
    looping = 'values="0;1" calcMode="discrete" repeatCount="indefinite"'
    shapes = "".join(shape.svg() for shape in frame.shapes)
    return f'<g><animate attributeName="opacity" {looping} {timing}/>{shapes}</g>'


def main() -> None:
    recording = next(each for each in load_recordings() if each.temperature == 0)
    frames = [Drawing(HEIGHT) for _ in range(PASSES)]
    draw_lane(frames, recording, recording.replay(0).steps, top=28)
    draw_lane(frames, recording, recording.replay(K).steps, top=86)
    parts = [shape.svg() for shape in background(recording).shapes]
    parts += [animated(frame, index) for index, frame in enumerate(frames)]
    size = f'viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{"".join(parts)}</svg>\n'
    OUT.write_text(svg, encoding="utf-8")


if __name__ == "__main__":
    main()
