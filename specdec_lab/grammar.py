"""From a JSON Schema or a regular expression to a grammar that llguidance can match (lesson 11)."""

import re
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Union

from specdec_lab.matcher import Matcher
from specdec_lab.models.base import Model
from specdec_lab.schema import GrammarWarning, schema_text
from specdec_lab.utils.checks import flag

if TYPE_CHECKING:  # llguidance is imported where it is used, so all else works without it
    from llguidance import LLTokenizer

GrammarSource = Union["Grammar", Mapping[str, Any], str, re.Pattern[str]]
# By default llguidance allows jump-forward text in one tokenisation only, and only in its mask:
# testing one token would then disagree with the mask. So every spelling of legal text is legal.
EVERY_SPELLING = '%llguidance {"no_forcing": true}'


class Grammar:
    """A JSON Schema, as a dict or as text that begins with "{", or else a regular expression.

    `fast_path=False` builds the whole mask for every token. The distribution is the same.
    """

    def __init__(
        self, source: Mapping[str, Any] | str | re.Pattern[str], *, fast_path: bool = True
    ) -> None:
        from llguidance import LLMatcher, regex_to_lark

        self.fast_path = flag("fast_path", fast_path)
        if isinstance(source, Mapping) or isinstance(source, str) and source.lstrip()[:1] == "{":
            self._kind = "JSON Schema"
            rule = f"%json {schema_text(source)}"
        else:
            self._kind = "regular expression"
            _warn_if_schema_without_brace(source)
            rule = f"/{regex_to_lark(_pattern(source), 'd')}/"
        self.lark = f"{EVERY_SPELLING}\nstart: {rule}"
        # A warning means that something would be ignored, and the output might not validate.
        _, problems = LLMatcher.validate_grammar_with_warnings(self.lark)
        if problems:
            raise self._refusal(problems[0])

    def matcher(self, target: Model, prompt_length: int, end_tokens: Sequence[int]) -> Matcher:
        from llguidance import LLMatcher

        if not hasattr(target.tokenizer, "backend_tokenizer"):
            raise ValueError("A grammar needs a fast tokenizer. Pass tokenizer= to load().")
        if not end_tokens:
            raise ValueError("A grammar needs an end token to finish with. Give an eos_token_id.")
        vocabulary = _vocabulary(target.tokenizer, target.vocab_size, tuple(end_tokens))
        inner = LLMatcher(vocabulary, self.lark, log_level=0)
        if inner.is_error():
            raise self._refusal(inner.get_error())
        matcher = Matcher(inner, vocabulary, target.vocab_size, prompt_length, self.fast_path)
        matcher.mask([0] * prompt_length)  # raises an error now if nothing at all can match
        return matcher

    def _refusal(self, problem: str) -> ValueError:
        cause = re.split(r"\n +\d+ \|", re.sub(r"^at \d+\(\d+\): ", "", problem))[0].strip()
        return ValueError(
            f"This {self._kind} cannot be enforced: {cause[:500]}\nMend that part, or leave it out "
            "and check it afterwards."
        )


def _warn_if_schema_without_brace(source: object) -> None:
    if isinstance(source, str) and re.match(r'\s*"[$\w]+"\s*:.*}\s*$', source, re.DOTALL):
        message = 'This is read as a regular expression. If it is a schema, it lacks its first "{".'
        warnings.warn(message, GrammarWarning, stacklevel=3)


def _pattern(source: object) -> str:
    if isinstance(source, re.Pattern):
        inline = re.compile(source.pattern).flags if not source.flags & re.VERBOSE else 0
        if source.flags != inline:
            raise ValueError("A compiled pattern's flags are not read. Write them in it, as (?i).")
        source = source.pattern
    if not isinstance(source, str):
        raise TypeError(
            "grammar must be a JSON Schema (a dict) or a regular expression (a string), but got "
            f"{type(source).__name__}. For a pydantic model, pass its model_json_schema()."
        )
    if not source:
        raise ValueError("An empty regular expression allows no text. Leave grammar out.")
    return source


@lru_cache(4)
def _vocabulary(tokenizer: Any, size: int, end_tokens: tuple[int, ...]) -> "LLTokenizer":
    """Every token's bytes, in a trie. That takes about a second to build."""
    from llguidance import LLTokenizer, TokenizerWrapper
    from llguidance.hf import from_tokenizer

    size = max(size, len(tokenizer))
    try:
        vocabulary = from_tokenizer(tokenizer, size, list(end_tokens))
    except ValueError as error:
        raise ValueError(
            f"A grammar cannot read this tokenizer ({error}). Use a model whose tokens are made of "
            "bytes, such as SmolLM2, Llama or Qwen."
        ) from error
    # llguidance takes every added token in angle brackets for a special one, which is never text.
    ordinary = {
        token for token, added in tokenizer.added_tokens_decoder.items() if not added.special
    }
    if not any(map(vocabulary.is_special_token, ordinary)):
        return vocabulary

    class Corrected:
        eos_token_id = end_tokens[0]
        bos_token_id = None
        tokens = [vocabulary.decode_bytes([token]) for token in range(size)]
        special_token_ids = [*filter(vocabulary.is_special_token, {*range(size)} - ordinary)]
        __call__ = staticmethod(vocabulary.tokenize_bytes)

    return LLTokenizer(TokenizerWrapper(Corrected()), size, list(end_tokens))
