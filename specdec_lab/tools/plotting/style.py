"""The course's colours, and helpers for figures that Jupyter displays without pyplot."""

from dataclasses import dataclass
from io import BytesIO
from pathlib import PureWindowsPath
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from specdec_lab.trace import Kind

# From Okabe and Ito's palette for colour-blind readers.
GREEN = "#009E73"
RED = "#D55E00"
BLUE = "#0072B2"
ORANGE = "#E69F00"

GREY = "#8A8A8A"
DARK_GREY = "#555555"
PALE_GREY = "#E2E2E2"
DARK_GREEN = "#00714F"  # GREEN and ORANGE are too pale for text
DARK_ORANGE = "#8F5F00"
PALE_BLUE = "#CBE4F5"
PALE_ORANGE = "#FBE3B0"
INK = "#1A1A1A"

TARGET = BLUE
DRAFT = ORANGE

END_OF_LATIN = "\u0250"  # matplotlib's default fonts lack many of the characters after it
DRAWABLE_SYMBOLS = "αβλ→…↵×−‘’“”–—★"

# Metadata for JupyterLab: in a narrow window, scroll a figure and do not shrink its labels.
FULL_SIZE = {"image/png": {"unconfined": True}}

Point = tuple[float, float]


@dataclass(frozen=True)
class Look:
    """The style of one kind of token.

    Dark text on a pale fill is legible in any theme. Each kind has a cue besides its colour.
    """

    edge: str
    fill: str
    struck: bool = False
    bold: bool = False
    dashed: bool = False
    prefix: str = ""


LOOKS: dict[Kind, Look] = {
    "accepted": Look(GREEN, "#CDEFE4"),
    "rejected": Look(RED, "#FADBC4", struck=True),
    "discarded": Look(GREY, "#F0F0F0", struck=True, dashed=True),
    "corrected": Look(BLUE, "#CBE4F5", bold=True),
    "bonus": Look(ORANGE, "#FDEFB8", prefix="★"),
    "plain": Look(GREY, "#FFFFFF", dashed=True),
}


class Picture(Figure):
    """A figure that Jupyter shows as a PNG, on opaque white to be legible in a dark theme."""

    def _repr_png_(self) -> bytes:
        buffer = BytesIO()
        self.savefig(buffer, format="png", facecolor="white", pil_kwargs={"compress_level": 3})
        return buffer.getvalue()

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict[str, bytes], dict[str, Any]]:
        return {"image/png": self._repr_png_()}, FULL_SIZE


def canvas(
    columns: int = 1, height: float = 3.2, left: float = 0.09, inches_below: float = 0.55
) -> tuple[Picture, list[Axes]]:
    """A figure `height` inches high, and a set of axes for each of its `columns`.

    Margins are fixed, because automatic layout would double a slider's response time. `left` is
    a fraction of the figure's width.
    """
    figure = Picture(figsize=(8, height), dpi=90)
    margins = {
        "left": left,
        "right": 0.98,
        "wspace": 0.25,
        "bottom": inches_below / height,
        "top": 1 - 0.4 / height,
    }
    panels = list(figure.subplots(1, columns, squeeze=False, gridspec_kw=margins)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def sheet(width: float, height: float, inches_per_line: float) -> tuple[Picture, Axes]:
    """A blank figure for a diagram: x runs from 0 to `width`, and y down to `height` lines."""
    figure = Picture(figsize=(8, height * inches_per_line), dpi=90)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    return figure, axes


def heading(axes: Axes, text: str) -> None:
    axes.set_title(literal(text), loc="left", fontsize=11, y=1.02)


def draw_arrow(axes: Axes, start: Point, end: Point, color: str = GREY, **style: Any) -> None:
    axes.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": color, **style})


def short_name(model_name: str) -> str:
    """A Hugging Face model's name without its owner, or the last part of a folder's path."""
    return PureWindowsPath(model_name).name or model_name  # it splits at either kind of slash


def literal(text: str) -> str:
    """`drawable` text, escaped so that matplotlib does not parse it as mathtext."""
    return drawable(text).replace("$", r"\$")


def clipped(text: str, max_length: int) -> str:
    """A token's label, in at most `max_length` characters. A blank token shows as "_"."""
    label = drawable(text).strip() or "_"
    return label if len(label) <= max_length else f"{label[: max_length - 1]}…"


def drawable(text: str) -> str:
    """`text` on one line, with "?" for each character that the font may lack."""
    one_line = text.replace("\n", "↵").replace("\t", " ")
    return "".join(char if _has_glyph(char) else "?" for char in one_line)


def _has_glyph(char: str) -> bool:
    return char.isprintable() and (char < END_OF_LATIN or char in DRAWABLE_SYMBOLS)
