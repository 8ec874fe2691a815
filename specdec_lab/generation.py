"""The entry points: `generate` and `stream` for one prompt, and their batched forms."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

from specdec_lab.batching import schedule
from specdec_lab.draft import Drafter, Load
from specdec_lab.grammar import GrammarSource
from specdec_lab.models.base import Model, require_model
from specdec_lab.models.cache import Batch
from specdec_lab.models.prompts import Prompt
from specdec_lab.options import (
    NEW_TOKENS,
    EndTokens,
    GenerationOptions,
    Penalty,
    StopStrings,
    Verification,
    prepare,
)
from specdec_lab.trace import Run, Step
from specdec_lab.utils.checks import whole_number

BATCH_SIZE = 32
PER_PROMPT_OPTIONS = ("drafter", "max_new_tokens", "temperature", "seed", "grammar")


def generate(
    target: Model,
    prompt: Prompt,
    *,
    drafter: Drafter | None = None,
    max_new_tokens: int = NEW_TOKENS,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: Penalty = "model",
    seed: int | None = None,
    eos_token_id: EndTokens = "model",
    stop: StopStrings = None,
    chat: bool = True,
    verification: Verification = "token",
    grammar: GrammarSource | None = None,
) -> Run:
    """Decode from `target` to the end, and return the run.

    `prompt` is text, chat messages or token ids. Without a `drafter` this is plain decoding.
    Temperature 0 is greedy. `repetition_penalty`, `eos_token_id` and `stop` default to those in
    the model's generation config. None turns the first two off, and () the third.
    The text ends just before a `stop` string, and the ids with the token that completed it.
    `verification="block"` accepts a little more of a sampled chain, and is lossless too.
    A `LossyRule` there accepts more still, but changes the text, and the run is marked `lossy`.
    `grammar` is a JSON Schema or a regular expression that the text must obey.
    """
    options = GenerationOptions(
        drafter=drafter,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        eos_token_id=eos_token_id,
        stop=stop,
        chat=chat,
        verification=verification,
        grammar=grammar,
    )
    return Run(list(_steps(target, prompt, options)))


def stream(
    target: Model,
    prompt: Prompt,
    *,
    drafter: Drafter | None = None,
    max_new_tokens: int = NEW_TOKENS,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: Penalty = "model",
    seed: int | None = None,
    eos_token_id: EndTokens = "model",
    stop: StopStrings = None,
    chat: bool = True,
    verification: Verification = "token",
    grammar: GrammarSource | None = None,
) -> Iterator[Step]:
    """Yield each step with its new text, as it happens. The arguments are those of `generate`."""
    options = GenerationOptions(
        drafter=drafter,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        eos_token_id=eos_token_id,
        stop=stop,
        chat=chat,
        verification=verification,
        grammar=grammar,
    )
    return _steps(target, prompt, options)


def generate_batch(
    target: Model, prompts: Sequence[Prompt], *, batch_size: int = BATCH_SIZE, **options: Any
) -> list[Run]:
    """Decode up to `batch_size` prompts at once, and return a run for each prompt.

    When one finishes, the next in `prompts` takes its slot. The `options` are those of `generate`.
    `drafter`, `max_new_tokens`, `temperature`, `seed` and `grammar` may be lists, with an entry
    for each prompt. One `seed` for all gives each prompt a different one that is made from it.
    """
    steps = stream_batch(target, prompts, batch_size=batch_size, **options)
    runs = [Run([]) for _ in prompts]
    for index, step in steps:
        runs[index].steps.append(step)
    return runs


def stream_batch(
    target: Model, prompts: Sequence[Prompt], *, batch_size: int = BATCH_SIZE, **options: Any
) -> Iterator[tuple[int, Step]]:
    """Yield each step with its prompt's index. The arguments are those of `generate_batch`."""
    require_model("target", target)
    batch_size = whole_number("batch_size", batch_size, minimum=1)
    if not isinstance(prompts, list | tuple) or any(isinstance(p, int | Mapping) for p in prompts):
        raise TypeError("prompts must be a list of prompts. For a single one, write [prompt].")
    load = Load(batch=Batch(min(batch_size, len(prompts))))
    starters = []
    for index, own_options in enumerate(_options_for_each(len(prompts), options)):
        try:
            starters.append(prepare(target, prompts[index], own_options, load))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"For prompts[{index}]: {error}") from error
    return schedule((start() for start in starters), batch_size, load=load)


def _steps(target: Model, prompt: Prompt, options: GenerationOptions) -> Iterator[Step]:
    start = prepare(target, prompt, options, Load())
    return (step for _, step in schedule([start()]))


def _options_for_each(count: int, given: dict[str, Any]) -> list[GenerationOptions]:
    known = [option.name for option in fields(GenerationOptions)]
    if unknown := given.keys() - known:
        raise TypeError(f"There is no option {min(unknown)!r}. Choose from: {', '.join(known)}.")
    lists = {
        name: given[name]
        for name in PER_PROMPT_OPTIONS
        if isinstance(given.get(name), list | tuple | range)
    }
    if given.get("seed") is not None and "seed" not in lists:
        rng = random.Random(whole_number("seed", given["seed"]))
        lists["seed"] = [rng.getrandbits(63) for _ in range(count)]
    for name, values in lists.items():
        if len(values) != count:
            raise ValueError(
                f"{name} has {len(values)} entries for {count} prompts. Give one value for "
                "all, or one for each."
            )
    return [
        GenerationOptions(**given | {name: values[index] for name, values in lists.items()})
        for index in range(count)
    ]
