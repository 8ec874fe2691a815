"""The acceptance rule: which guesses are kept. `verify_block.py` has the only other one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from specdec_lab.draft import ROOT, Draft, Node
from specdec_lab.sampling import Sampler
from specdec_lab.trace import Kind, Verdict


@dataclass
class Outcome:
    path: list[int] = field(default_factory=list)  # the accepted nodes
    verdicts: list[Verdict] = field(default_factory=list)  # the target's own token comes last
    laws: list[Tensor] = field(default_factory=list)  # (V,) each emitted token's p


def verify(draft: Draft, logits: Tensor, history: Sequence[int], sampler: Sampler) -> Outcome:
    """Walk down the draft while guesses are accepted, then add one token from the target.

    `logits` is (1 + nodes, V): the root's row, then each node's. A node's row judges its children.
    """
    outcome, history = Outcome(), list(history)
    untested = {index for index, node in enumerate(draft.nodes) if node.candidate}
    parent = ROOT
    while True:
        children, row = draft.children(parent), logits[parent + 1]
        # A certain guess is accepted with chance p, so it is the same to draw first and compare.
        # Then no random number depends on it, even if it was copied from a run with this seed.
        draws_first = sampler.greedy or all(draft.nodes[child].q is None for child in children)
        drawn, p = (
            sampler.draw(row, history) if draws_first else (None, sampler.probs(row, history))
        )
        outcome.laws.append(remaining := p)
        for child in children:
            node = draft.nodes[child]
            untested.remove(child)
            accepted = node.token == drawn if draws_first else accepts(node, remaining, sampler)
            outcome.verdicts.append(verdict_on("accepted" if accepted else "rejected", node, p))
            if accepted:
                outcome.path.append(child)
                history.append(node.token)
                parent = child
                break
            if not draws_first:
                remaining = residual(remaining, law_of(node, like=p))
        else:  # no child was accepted, so the target speaks and the step ends
            outcome.verdicts += [verdict_on("discarded", draft.nodes[i]) for i in sorted(untested)]
            token = sampler.pick(remaining) if drawn is None else drawn
            kind: Kind = "corrected" if children else "bonus" if outcome.path else "plain"
            q = _chance(draft.nodes[children[0]], token) if children else None
            outcome.verdicts.append(Verdict(kind, token, float(p[token]), q))
            return outcome


def accepts(node: Node, p: Tensor, sampler: Sampler) -> bool:
    """A sampled guess is kept with probability min(1, p/q)."""
    return sampler.toss(float(p[node.token]) / _chance(node, node.token))


def residual(p: Tensor, q: Tensor) -> Tensor:
    """What to draw from after a rejection: max(0, p - q), normalised."""
    shortfall = (p - q).clamp(min=0)
    total = shortfall.sum()
    return shortfall / total if total > 0 else p  # only rounding can reject when p equals q


def law_of(node: Node, like: Tensor) -> Tensor:
    if node.q is not None:
        return node.q
    return torch.zeros_like(like).index_fill_(0, torch.tensor(node.token), 1.0)


def _chance(node: Node, token: int) -> float:
    return float(token == node.token if node.q is None else node.q[token])


def verdict_on(kind: Kind, node: Node, p: Tensor | None = None) -> Verdict:
    p_token = None if p is None else float(p[node.token])
    return Verdict(kind, node.token, p_token, _chance(node, node.token))
