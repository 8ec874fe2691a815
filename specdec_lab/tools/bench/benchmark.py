"""`benchmark`: what `specdec-lab bench` does, for models and drafters that are already made."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from specdec_lab.draft import Drafter
from specdec_lab.models.base import Model, require_model
from specdec_lab.tools.bench.answer import Row
from specdec_lab.tools.bench.contenders import ours
from specdec_lab.tools.bench.metrics import BASELINE, Figures, decoder_names, figures
from specdec_lab.tools.bench.prompts import COURSE, PromptSource, choose, from_source
from specdec_lab.tools.bench.report import summary
from specdec_lab.tools.bench.run import encode_prompts, interleave
from specdec_lab.utils.checks import whole_number

if TYPE_CHECKING:
    from specdec_lab.tools.plotting.style import Picture


@dataclass(frozen=True, repr=False)
class Benchmark:
    rows: list[Row]  # for each prompt, its task and each decoder's answer
    greedy: bool

    def figures(self, name: str) -> Figures:
        """One decoder's speed-up, acceptance length and so on, over all the prompts."""
        if name not in (names := decoder_names(self.rows)):
            raise ValueError(f"There is no decoder {name!r}. Choose from: {', '.join(names)}.")
        return figures(self.rows, name, self.greedy)

    def picture(self) -> "Picture":
        from specdec_lab.tools.bench.figure import speedup_figure  # matplotlib is slow to import

        return speedup_figure(self.rows)

    def __repr__(self) -> str:
        return summary(self.rows, self.greedy)


def benchmark(
    target: Model,
    drafters: Mapping[str, Drafter],
    prompts: PromptSource | None = None,
    *,
    max_new_tokens: int = 64,
    **options: Any,
) -> Benchmark:
    """Time each of `drafters` against plain decoding. After a warm-up, they take turns.

    `prompts` is a file or a list, and by default one of the course's for each task. The `options`
    are those of `generate`, with a seed of 0. The drafters learn nothing, since copies are timed.
    """
    require_model("target", target)
    if not (isinstance(drafters, Mapping) and drafters):
        raise TypeError('drafters must be a dict that names each, as in {"mine": Mine()}.')
    if drafters.get(BASELINE) is not None:
        raise ValueError(f'"{BASELINE}" is the name of the baseline. Give your drafter another.')
    if "chat" in options:
        raise TypeError("benchmark has no option 'chat'. Text goes through the chat template.")
    max_new_tokens = whole_number("max_new_tokens", max_new_tokens, minimum=1)
    chosen = choose(from_source(COURSE), each=1) if prompts is None else from_source(prompts)
    if not chosen:
        raise ValueError("There are no prompts. Give at least one.")
    encoded = encode_prompts(chosen, target, max_new_tokens)
    copies = {
        name: each.snapshot() if isinstance(each, Drafter) else each
        for name, each in drafters.items()
    }
    contender = ours(target, {BASELINE: None, **copies}, **{"seed": 0} | options)
    rows = list(interleave([contender], encoded, max_new_tokens))
    return Benchmark(rows, greedy=not options.get("temperature"))
