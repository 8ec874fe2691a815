"""A tiny random model of each family, and what holds for it. It makes the table in docs/models.md.

To write that table again: python -m tests.models.families
"""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig

import specdec_lab as sl
from specdec_lab.models.base import Request
from specdec_lab.tools.tables import markdown_table
from tests.tiny import PROMPT, random_model, reference, reference_logits, tiny

DOC = Path(__file__).parents[2] / "docs" / "models.md"
HEADER = ["family", "model type", "exact", "tuned decoder", "trees"]
WINDOW = 4  # the tests go far past it

SMALL = {"intermediate_size": 48, "num_key_value_heads": 2}
HEADS = SMALL | {"head_dim": 8}
SLIDING = {"sliding_window": WINDOW}
MIXED = SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED_EXPERT = QWEN_EXPERTS | {"shared_expert_intermediate_size": 16}
GEMMA = HEADS | MIXED | {"tie_word_embeddings": False}  # a tied random model repeats one token
GEMMA_4 = GEMMA | {
    "num_hidden_layers": 4,
    "layer_types": MIXED["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "pad_token_id": 0,
    "vocab_size_per_layer_input": 64,
    "hidden_size_per_layer_input": 8,
}
DELTA_NET = HEADS | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2}

# model type -> the family's name, and how its config differs from `tiny`'s
FAMILIES = {
    "llama": ("Llama, SmolLM2", {}),
    "smollm3": ("SmolLM3", SMALL | {"no_rope_layers": [1, 0]}),
    "qwen2": ("Qwen2, Qwen2.5", {}),
    "qwen3": ("Qwen3", {}),
    "qwen2_moe": ("Qwen2 MoE", SMALL | SHARED_EXPERT),
    "qwen3_moe": ("Qwen3 MoE", HEADS | QWEN_EXPERTS),
    "qwen3_next": ("Qwen3-Next (hybrid)", DELTA_NET | SHARED_EXPERT),
    "qwen3_5_text": ("Qwen3.5 (hybrid)", DELTA_NET | {"head_dim": 32}),
    "lfm2": ("LFM2 (hybrid)", SMALL | {"layer_types": ["conv", "full_attention"]}),
    "mistral": ("Mistral, with a sliding window", SLIDING),
    "ministral": ("Ministral", HEADS | MIXED),
    "ministral3": ("Ministral 3", HEADS),
    "mixtral": ("Mixtral (MoE)", SMALL | SLIDING | EXPERTS),
    "gemma": ("Gemma", HEADS | {"tie_word_embeddings": False}),
    "gemma2": ("Gemma 2", GEMMA),
    "gemma3_text": ("Gemma 3", GEMMA),
    "gemma4_text": ("Gemma 4", GEMMA_4),
    "gpt_oss": ("gpt-oss (MoE)", HEADS | MIXED | EXPERTS),
    "phi": ("Phi-2", SMALL),
    "phi3": ("Phi-3, Phi-4", SMALL | SLIDING),
    "phimoe": ("Phi MoE", SMALL | SLIDING | EXPERTS),
    "olmo3": ("OLMo 3", SMALL | MIXED),
    "olmoe": ("OLMoE", SMALL | {"num_experts": 4, "num_experts_per_tok": 2}),
    "granite": ("Granite", SMALL),
    "granitemoe": ("Granite MoE", SMALL | EXPERTS),
    "gpt2": ("GPT-2", {}),
    "gpt_neo": ("GPT-Neo", {}),
    "gpt_neox": ("GPT-NeoX, Pythia", {"intermediate_size": 48}),
    "opt": ("OPT", {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3}),
    "bloom": ("BLOOM", {}),
}
# model type -> the family's name, its language model's type, and its vision tower's config
WITH_VISION = {
    "gemma3": ("Gemma 3, with a vision tower", "gemma3_text", TOWER),
    "gemma4": ("Gemma 4, with a vision tower", "gemma4_text", TOWER),
    "mistral3": ("Mistral 3, with a vision tower", "mistral", TOWER | {"model_type": "pixtral"}),
    "qwen3_5": (
        "Qwen3.5, with a vision tower",
        "qwen3_5_text",
        {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2},
    ),
}
MODEL_TYPES = [*FAMILIES, *WITH_VISION]


def tiny_of(model_type):
    if model_type in FAMILIES:
        return tiny(model_type, **FAMILIES[model_type][1])
    _, text_type, tower = WITH_VISION[model_type]
    text = tiny_of(text_type).config.to_dict()
    config = AutoConfig.for_model(
        model_type, text_config=text, vision_config=dict(tower), tie_word_embeddings=False
    )
    torch.manual_seed(0)
    return random_model(config)


class MostlyRight(sl.Drafter):
    """Drafts the expected answer, with a mistake at every seventh token."""

    def __init__(self, expected):
        self.text = [*PROMPT, *expected]
        self.text[::7] = [(token + 1) % 64 for token in self.text[::7]]

    def propose(self, context):
        return sl.Draft.chain(self.text[len(context.tokens) :][:3])


def row_for(model_type):
    """Load the family from a folder, as a reader would, and hold it against transformers."""
    source = tiny_of(model_type)
    # Windows cannot delete the weights file while the model has it mapped.
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source.save_pretrained(folder)
        model = sl.load(folder)
        expected = reference(source, PROMPT, 24)
        run = sl.generate(model, PROMPT, drafter=MostlyRight(expected), max_new_tokens=24)
        assert 0 < run.accepted < run.proposed, "there was no rollback to test"
        exact = run.tokens == expected
        backends = [model, sl.load(source, backend="transformers")]
        trees = model.scores_trees and all(honours_a_tree(each, source) for each in backends)
        assert trees == model.scores_trees, "it is given trees, and scores them wrongly"
    name = (FAMILIES | WITH_VISION)[model_type][0]
    answers = [exact, model.backend == "fast", trees]
    return [name, f"`{model_type}`", *("yes" if answer else "no" for answer in answers)]


def honours_a_tree(model, source):
    """The last branch lies more slots past its parent than the window is wide."""
    paths = [[10], [10, 20], [10, 20, 21], [10, 20, 21, 22], [10, 30], [40], [10, 30, 31]]
    slots = {tuple(path): len(PROMPT) + index for index, path in enumerate(paths)}
    parents = [slots.get(tuple(path[:-1]), len(PROMPT) - 1) for path in paths]
    cache = model.new_cache()
    model.score(PROMPT, cache)
    logits = model.forward(Request(model, cache, [path[-1] for path in paths], parents)).logits
    cache.keep(len(cache) - 1)
    logits = torch.cat([logits, model.score([50], cache)])
    paths.append([*paths[-1], 50])
    expected = torch.stack([reference_logits(source, PROMPT + path)[-1] for path in paths])
    return torch.allclose(logits, expected, atol=5e-4)


TABLE = re.compile(rf"(?m)^\| {HEADER[0]} .*\n(\|.*\n)+")


def documented_rows():
    """The rows of the table in the docs, by model type."""
    lines = TABLE.search(DOC.read_text(encoding="utf-8"))[0].splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines[2:]]
    return {row[1].strip("`"): row for row in rows}


if __name__ == "__main__":
    table = markdown_table(HEADER, [row_for(model_type) for model_type in MODEL_TYPES])
    text = TABLE.sub(lambda _: table + "\n", DOC.read_text(encoding="utf-8"))
    DOC.write_text(text, encoding="utf-8")
