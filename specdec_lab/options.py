"""The options of one generation, and how they are checked and turned into a job to schedule."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from specdec_lab.batching import Job
from specdec_lab.decode import Decoding, decode
from specdec_lab.draft import Context, Drafter, Load
from specdec_lab.grammar import Grammar, GrammarSource
from specdec_lab.models.base import Model, require_model
from specdec_lab.models.continuation import anchor_token
from specdec_lab.models.generation_config import logits_processor
from specdec_lab.models.prompts import Prompt
from specdec_lab.sampling import Sampler
from specdec_lab.schema import GrammarWarning
from specdec_lab.stopping import Transcript
from specdec_lab.utils.checks import token_ids, whole_number
from specdec_lab.verify_lossy import LossyRule

NEW_TOKENS = 128
EndTokens = int | Sequence[int] | None | Literal["model"]
Penalty = float | None | Literal["model"]
StopStrings = str | Sequence[str] | None
Verification = Literal["token", "block"] | LossyRule


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """The keyword arguments of `generate`, whose docstring explains them."""

    drafter: Drafter | None = None
    max_new_tokens: int = NEW_TOKENS
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: Penalty = "model"
    seed: int | None = None
    eos_token_id: EndTokens = "model"
    stop: StopStrings = None
    chat: bool = True
    verification: Verification = "token"
    grammar: GrammarSource | None = None


def prepare(
    target: Model, prompt: Prompt, options: GenerationOptions, load: Load
) -> Callable[[], Job]:
    """Check everything now, and return a function that starts the job.

    The KV cache is allocated only at the start, so that a queued prompt holds no memory.
    """
    require_model("target", target)
    _check_method(options)
    penalty = options.repetition_penalty
    if isinstance(penalty, str) and penalty == "model":
        penalty = getattr(target.generation_config, "repetition_penalty", None)
    sampler = Sampler(options.temperature, options.top_k, options.top_p, penalty, options.seed)
    max_new_tokens = whole_number("max_new_tokens", options.max_new_tokens)
    end_tokens = _end_tokens(target, options.eos_token_id)
    stop_strings = _stop_strings(target, options.stop)
    tokens = target.encode(prompt, chat=options.chat)
    max_length = len(tokens) + max_new_tokens
    if max_length > target.max_positions:
        raise ValueError(
            f"The prompt is too long: its {len(tokens)} tokens and max_new_tokens={max_new_tokens} "
            f"exceed the context of {target.name}, {target.max_positions} positions. "
            "Shorten the prompt or lower max_new_tokens."
        )
    if (grammar := options.grammar) is not None:
        if not end_tokens and options.eos_token_id == "model":  # a grammar needs one to finish
            end_tokens = _end_tokens(target, getattr(target.tokenizer, "eos_token_id", None))
        grammar = grammar if isinstance(grammar, Grammar) else Grammar(grammar)
        sampler.matcher = grammar.matcher(target, len(tokens), end_tokens)
    if target.needs_processors:
        sampler.processor = logits_processor(
            target, tokens, max_new_tokens, end_tokens, sampler.repetition_penalty
        )
        sampler.repetition_penalty = 1.0  # it has its place among the processors
    load.batch.longest = max(load.batch.longest, max_length)

    rule = options.verification
    is_lossy = isinstance(rule, LossyRule) and rule.setting > 0 and options.drafter is not None

    def start() -> Job:
        context = Context(
            tokens=tuple(tokens),
            remaining_tokens=max_new_tokens - 1,
            sampler=sampler,
            target=target,
            cache=target.new_cache_in(load.batch, max_length),
            verification=rule if isinstance(rule, str) else "token",
            load=load,
            lossy_rule=rule if is_lossy else None,
        )
        transcript = Transcript(
            target.decode,
            max_new_tokens,
            end_tokens,
            stop_strings,
            special_stop=_with_special_tokens(target, stop_strings),
            decode_special=partial(target.decode, special=True),
            # A tokenizer may drop a text's leading space, and a grammar has counted that space.
            before=[anchor_token(target.tokenizer)] if sampler.matcher else [],
        )
        decoding = decode(context, options.drafter, transcript)
        if sampler.matcher and max_new_tokens == NEW_TOKENS:
            decoding = _warn_if_cut_off(decoding, transcript)
        return Job(decoding, context.cache)

    return start


def _warn_if_cut_off(decoding: Decoding, transcript: Transcript) -> Decoding:
    yield from decoding
    if transcript.finish_reason == "length":
        warnings.warn(
            f"The text reached the default length of {NEW_TOKENS} tokens before its grammar had "
            "ended, so it may not match. Raise max_new_tokens.",
            GrammarWarning,
            stacklevel=2,
        )


def _check_method(options: GenerationOptions) -> None:
    if not isinstance(options.drafter, Drafter | None):
        raise TypeError(
            f"drafter must be a Drafter, but got {type(options.drafter).__name__}. "
            'Make one with make_drafter("draft", target, drafts=[draft]).'
        )
    if options.verification not in ("token", "block") and not isinstance(
        options.verification, LossyRule
    ):
        raise ValueError(
            f'verification must be "token" or "block", but got {options.verification!r}. To give '
            'up losslessness, pass a rule such as LossyRule("typical", 3).'
        )


def _end_tokens(target: Model, given: object) -> Sequence[int]:
    if isinstance(given, str) and given == "model":
        return target.end_tokens
    return token_ids("eos_token_id", _as_list(given), target.vocab_size)


def _stop_strings(target: Model, given: object) -> list[str]:
    if given is None:
        given = getattr(target.generation_config, "stop_strings", None)
    strings = _as_list(given)
    if not all(isinstance(string, str) for string in strings):
        raise TypeError("stop takes a string or a list of strings. For ids, use eos_token_id.")
    if "" in strings:
        raise ValueError("An empty stop string would match at once. Leave it out.")
    if strings and target.tokenizer is None:
        raise ValueError("Stop strings need a tokenizer. Pass tokenizer= to load().")
    return strings


def _with_special_tokens(target: Model, strings: list[str]) -> list[str]:
    """Those that contain a whole special token. Part of one, such as "|", is ordinary text."""
    added = target.tokenizer.added_tokens_decoder.values() if strings else ()
    special = [str(token) for token in added if token.special]
    return [string for string in strings if any(token in string for token in special)]


def _as_list(given: object) -> list:
    """An option that takes none, one or several values, as a list."""
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple | set) else [given]
