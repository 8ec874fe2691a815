"""A target, a draft and an EAGLE layer of real shapes, with an acceptance rate that can be set.

Every layer does its full work, but adds little to the hidden state, which stays near the token's
embedding. The LM head's row for token t + 1 is the embedding of t, so the target counts upwards.
For a random share of the tokens, 1 - alpha, the drafters have the next token's embedding instead.
There they count up by two, and are rejected.

So the time of each pass is that of the real model, and the text means nothing.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast, Qwen3Config

from specdec_lab.heads.eagle import EagleNetwork
from specdec_lab.models.base import Model
from specdec_lab.models.sources import meta_model
from specdec_lab.tools.profiles import GPU_DRAFT, GPU_TARGET

SHAPE_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {GPU_TARGET: (2560, 9728, 36, 32), GPU_DRAFT: (1024, 3072, 28, 16)}
SHARED_CONFIG = {"vocab_size": 151_936, "num_key_value_heads": 8, "head_dim": 128}
WEIGHT_SCALE = 0.02  # the standard deviation of most weights
RESIDUAL_SCALE = 0.001  # that of the two projections that write to the residual stream


def config_of(name: str) -> Any:
    sizes = dict(zip(SHAPE_KEYS, SHAPES[name], strict=True))
    return Qwen3Config(**sizes, **SHARED_CONFIG, tie_word_embeddings=True)


def write_pair(
    root: Path, alpha: float, device: torch.device, dtype: torch.dtype
) -> tuple[Path, Path]:
    """The folders of the target and the draft. `device` only speeds up the random numbers."""
    torch.manual_seed(0)
    target = config_of(GPU_TARGET)
    draft = config_of(GPU_DRAFT)
    agrees = torch.rand(target.vocab_size, 1) < alpha

    def embeddings(width: int) -> tuple[Tensor, Tensor]:
        """The target's embeddings and a drafter's imperfect ones, each (vocab, width)."""
        correct = torch.randn(target.vocab_size, width, device=device).to("cpu", dtype)
        return correct, torch.where(agrees, correct, correct.roll(-1, 0))

    # The target's head reads the first half of its hidden state. The second half is for EAGLE.
    correct, imperfect = embeddings(target.hidden_size // 2)
    head = torch.cat([correct, torch.zeros_like(correct)], 1)
    target_folder = root / "synthetic-target"
    _write(target_folder, target, torch.cat([correct, imperfect], 1), head, device)

    correct, imperfect = embeddings(draft.hidden_size)
    draft_folder = root / "synthetic-draft"
    _write(draft_folder, draft, imperfect, correct, device)
    return target_folder, draft_folder


@torch.no_grad()
def eagle_for(target: Model) -> EagleNetwork:
    """Its output is the second half of the token's embedding, moved to where the head reads."""
    network = EagleNetwork(target.signature).eval().requires_grad_(False)
    for layer in network.from_states, network.from_thought, network.mix, network.down:
        layer.weight.mul_(RESIDUAL_SCALE)
        layer.bias.zero_()
    network.copy_gain.zero_()
    network.from_token.weight.copy_(torch.eye(network.width).roll(network.width // 2, 0))
    network.from_token.bias.zero_()
    network.gain.fill_(4.0)  # so that its q is as confident as the target's p
    return network


def _write(
    folder: Path, config: Any, embeddings: Tensor, head: Tensor, device: torch.device
) -> None:
    """One file for each weight, so that the whole model is never in the host's memory."""
    config.tie_word_embeddings = False
    config.dtype = embeddings.dtype
    config.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    files: dict[str, str] = {}
    for name, weight in _weights(config, embeddings, head, device):
        files[name] = f"model-{len(files)}.safetensors"
        save_file({name: weight}, folder / files[name], {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")


def _weights(
    config: Any, embeddings: Tensor, head: Tensor, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in meta_model(config).named_parameters():
        if "embed_tokens" in name:
            yield name, embeddings
        elif "lm_head" in name:
            yield name, head.roll(1, 0).mul_(WEIGHT_SCALE)
        elif "norm" in name:
            yield name, torch.ones(parameter.shape, dtype=embeddings.dtype)
        else:
            scale = RESIDUAL_SCALE if "o_proj" in name or "down_proj" in name else WEIGHT_SCALE
            weight = scale * torch.randn(parameter.shape, device=device)
            yield name, weight.to(embeddings.dtype).cpu()


def byte_tokenizer() -> Any:
    """A tokenizer with one token for each of the 256 bytes, and no merges."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: token for token, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)
