"""One step of speculative decoding, with every tensor on the device.

A GPU works through a queue, and goes idle whenever the host synchronises to read a result. So each
draft token goes into the next pass as a tensor, and so does the whole chain into the target's pass.
The host reads nothing until `verify_chain` has decided.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from specdec_lab.draft import Context
from specdec_lab.gpu.sampling import choose, distributions, probability
from specdec_lab.models.base import Work
from specdec_lab.models.device import Uniforms
from specdec_lab.verify import residual


def draft_chain(
    next_logits: Callable[[Tensor | None], Work[Tensor]], context: Context, k: int
) -> Work[tuple[Tensor, Tensor]]:
    """K draft tokens (k,), and the distributions (k, vocab) that they were drawn from.

    `next_logits` is given the draft tokens so far, and runs the draft for logits (1, vocab).
    """
    tokens = None
    draft_probs = []
    for _ in range(k):
        logits = yield from next_logits(tokens)
        q = distributions(logits, context, pending=tokens)
        token = choose(q, context)
        tokens = token if tokens is None else torch.cat([tokens, token])
        draft_probs.append(q)
    assert tokens is not None
    return tokens, torch.cat(draft_probs)


def verify_chain(
    tokens: Tensor,  # (k,)
    p: Tensor,  # (k + 1, vocab) the target's distributions
    q: Tensor,  # (k, vocab) the draft's
    accept_uniforms: Uniforms,  # (k,) one Bernoulli trial for each draft token
    token_uniform: Uniforms,  # (1,) samples the target's token
) -> tuple[Tensor, Tensor]:
    """How many draft tokens are accepted (1,), and the target's own token after them (1,)."""
    # Each is accepted with probability min(1, p / q), and the first rejection ends the chain.
    ratios = probability(p[:-1], tokens) / probability(q, tokens)
    accepted_count = count_leading(accept_uniforms.below(ratios))

    # After a rejection the token is drawn from max(0, p - q). The bonus token is drawn from p.
    next_token_probs = torch.cat([residual(p[:-1], q), p[-1:]])  # (k + 1, vocab)
    return accepted_count, token_uniform.draw(next_token_probs[accepted_count])


def verify_greedy_chain(tokens: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    """As `verify_chain`, but a draft token is accepted if it is the target's argmax."""
    target_tokens = p.argmax(-1)  # (k + 1,)
    accepted_count = count_leading(tokens == target_tokens[:-1])
    return accepted_count, target_tokens[accepted_count]


def count_leading(accepted: Tensor) -> Tensor:
    """The number of Trues (1,) before the first False in `accepted` (k,)."""
    rejections_so_far = (~accepted).cumsum(0)
    return (rejections_so_far == 0).sum(0, keepdim=True)
