"""The settings of one benchmark run. A run resumes only if all of them are unchanged."""

from dataclasses import asdict, dataclass
from typing import Any

from specdec_lab.tools.sampling_options import Sampling

STORED_KEYS = {  # where the results file's key is not the field's name
    "target_device": "target device",
    "draft_device": "draft device",
    "prompt_count": "prompts",
    "prompts_sha256": "prompts' SHA-256",
    "transformers_settings": "transformers settings",
    "transformers_dtype": "transformers dtype",
    "llama_servers": "llama.cpp",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    target: str
    drafts: list[str]  # from the smallest to the largest
    methods: list[str]
    weights: dict[str, str] | None  # a method -> its file from `specdec-lab train`
    k: list[int]
    target_device: str
    draft_device: str
    dtype: str | None
    compiled: bool | None
    sampling: Sampling
    verification: str
    max_new_tokens: int
    prompt_count: int
    prompts_sha256: str
    transformers_settings: list[str]  # such as "assisted:3"
    transformers_dtype: str | None
    llama_servers: list[str]  # their names
    chat_template_kwargs: dict[str, Any] | None = None
    quantize: str | None = None
    draft_quantize: str | None = None  # None is int8

    def record(self) -> dict[str, Any]:
        """As they are stored in the results file."""
        stored = {STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}
        for name in "chat_template_kwargs", "quantize", "draft_quantize":
            if not stored[name]:
                del stored[name]
        return stored
