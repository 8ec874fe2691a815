"""Tiny random transformers models, and what transformers itself says about them."""

import copy

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

import specdec_lab as sl
from specdec_lab.costs import Costs
from specdec_lab.heads.adapter import Adapter
from specdec_lab.models.families import auto_class

PROMPT = [3, 14, 15, 9, 26, 5]
LLAMA_LIKE = {"intermediate_size": 48, "num_key_value_heads": 2}
EXTRAS = {
    "llama": LLAMA_LIKE,
    "mistral": LLAMA_LIKE,
    "qwen2": LLAMA_LIKE,
    "qwen3": LLAMA_LIKE | {"head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
}


def tiny(kind="llama", seed=0, **changes):
    """Large initial weights make the output depend on the context, as a real model's does."""
    options = {
        "vocab_size": 64,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 128,
        "initializer_range": 0.3,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    config = AutoConfig.for_model(kind, **options | EXTRAS.get(kind, {}) | changes)
    torch.manual_seed(seed)
    return random_model(config)


def random_model(config):
    module = auto_class(config).from_config(config).eval()
    for name, weight in module.named_parameters():
        if "bias" in name or "norm" in name:  # these start as zeros and ones, which hides faults
            weight.data += 0.2 * torch.randn_like(weight)
    return module


def noisy_copy(module, noise=0.04, seed=1):
    """A draft that agrees with `module` often, but not always."""
    other = copy.deepcopy(module)
    torch.manual_seed(seed)
    for weight in other.parameters():
        weight.data += noise * torch.randn_like(weight)
    return other


def reference(module, prompt, count, **options):
    ids = torch.tensor([prompt], device=module.device)
    output = module.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options
    )
    return output[0, len(prompt) :].tolist()


def reference_logits(module, tokens):
    with torch.no_grad():
        return module(torch.tensor([tokens], device=module.device)).logits[0].float().cpu()


def word_tokenizer(order=range(64)):
    words = {f"w{word}": token for token, word in enumerate(order)}
    tokenizer = Tokenizer(models.WordLevel(words))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def linear_costs(c=0.1, extra=0.02, widest=11):
    return Costs(c, {width: 1 + extra * (width - 1) for width in range(1, widest + 1)})


def random_adapter(target, exit_layer=1):
    torch.manual_seed(0)
    adapter = Adapter(len(target.final_norm), exit_layer, target.signature)
    return adapter.eval().requires_grad_(False)


def draft_tokens_of(step):
    return [v.token for v in step.verdicts if v.kind in ("accepted", "rejected", "discarded")]


def spy_on_passes(model, monkeypatch):
    """The list that each of the model's forward requests will be added to."""
    requests, forward = [], model.forward
    monkeypatch.setattr(model, "forward", lambda r: requests.append(r) or forward(r))
    return requests


class TreeDrafter(sl.Drafter):
    """Two draft tokens a node, two levels deep: drawn from `model`, or its two likeliest."""

    def __init__(self, model, sampled):
        self.model, self.sampled = model, sampled

    def propose(self, context):
        draft = sl.Draft()
        self.grow(
            draft, -1, list(context.tokens), context.sampler, min(2, context.remaining_tokens)
        )
        return draft

    def grow(self, draft, parent, history, sampler, depth):
        if depth:
            q = sampler.probs(self.model.score(history, last=1)[0], history)
            for rank in range(2):
                token = sampler.pick(q) if self.sampled else int(q.topk(2).indices[rank])
                node = draft.add(token, q if self.sampled else None, parent=parent)
                self.grow(draft, node, [*history, token], sampler, depth - 1)


def zero_the_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
