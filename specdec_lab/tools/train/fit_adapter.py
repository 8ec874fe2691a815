"""Train an adapter to give the target's distribution from an early layer's hidden state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import rms_norm
from tqdm.auto import tqdm

from specdec_lab.heads.adapter import Adapter
from specdec_lab.models.base import Request, sublayers_of
from specdec_lab.models.llama import TunedLlama
from specdec_lab.tools.train.corpus import TrainingText
from specdec_lab.tools.train.loop import Task, fit, match_rate, sampled_cross_entropy, split


@dataclass(frozen=True)
class Example:
    embedded: Tensor  # (tokens, hidden)
    hidden: Tensor  # (tokens, hidden) at the exit layer
    likeliest: Tensor  # (answer, top)
    target_probs: Tensor  # (answer, top)


class AdapterTask(Task[Example]):
    network: Adapter

    def __init__(self, target: TunedLlama, exit_layer: int, examples: Sequence[Example]) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.network = _untrained_adapter(target, exit_layer, examples)
        self.target = target
        self.head = target.head_weight()  # (vocab, hidden)

    def loss(self, batch: Sequence[Example]) -> Tensor:
        hidden = torch.cat([self._adapt(example) for example in batch])
        hidden = rms_norm(hidden, hidden.shape[-1:]) * self.target.final_norm
        likeliest = torch.cat([example.likeliest for example in batch])
        target_probs = torch.cat([example.target_probs for example in batch])
        return sampled_cross_entropy(hidden, self.head, likeliest, target_probs).mean()

    def agreement(self, examples: Sequence[Example]) -> list[float]:
        matches = []
        for example in examples:
            draft_tokens = self.target.read_out(self._adapt(example)).argmax(-1)
            matches.append(draft_tokens == example.likeliest[:, 0].cpu())
        return [match_rate(matches)]

    def _adapt(self, example: Example) -> Tensor:
        """The adapter's output (answer, hidden)."""
        adapter = self.network
        hidden = example.hidden.float()
        kv_cache = adapter.kv_entries(example.embedded.float(), hidden)
        return adapter(hidden[-len(example.likeliest) :], kv_cache)


def fit_adapter(
    target: TunedLlama,
    corpus: Sequence[Sequence[TrainingText]],
    exit_layer: int,
    epochs: int,
    report: Callable[[str], None] = tqdm.write,
    checkpoint: Path | None = None,
) -> Adapter:
    """The answers to every twentieth prompt are held out, and `report` gets their agreement."""
    examples = [
        [make_example(target, text, exit_layer) for text in texts]
        for texts in tqdm(corpus, desc="Reading texts", leave=False, delay=2)
    ]
    training, held_out = split(examples)
    task = AdapterTask(target, exit_layer, training)
    fit(task, training, held_out, epochs, checkpoint, report)
    return task.network.requires_grad_(False)


def make_example(target: TunedLlama, text: TrainingText, exit_layer: int) -> Example:
    """Run the text through the layers before the exit."""
    tokens = text.tokens.tolist()
    cache = target.new_cache(len(tokens))
    skip = sublayers_of(range(exit_layer, target.layer_count))
    request = Request(target, cache, tokens, hidden_layers=(0, exit_layer), skip=skip, head=False)
    embedded, hidden = target.forward(request).hidden.values()
    return Example(
        embedded=embedded.bfloat16(),
        hidden=hidden.bfloat16(),
        likeliest=text.likeliest.to(hidden.device),
        target_probs=text.target_probs.to(hidden.device),
    )


def _untrained_adapter(target: TunedLlama, exit_layer: int, examples: Sequence[Example]) -> Adapter:
    """Random weights, and the mean and scale of its two inputs on a sample of the answers."""
    adapter = Adapter(len(target.final_norm), exit_layer, target.signature)
    sample = [
        torch.stack([example.embedded, example.hidden])[:, -len(example.likeliest) :]
        for example in examples[::8]
    ]
    inputs = torch.cat(sample, 1).float()  # (2, tokens, hidden)
    adapter.mean = inputs.mean(1)
    adapter.scale = inputs.std(1, correction=0) + 1e-6
    return adapter.to(target.device)
