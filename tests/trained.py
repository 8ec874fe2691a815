"""The learned drafters' networks for tiny targets."""

from functools import cache

import torch

from specdec_lab.heads.block import BlockNetwork
from specdec_lab.heads.eagle import EagleNetwork
from specdec_lab.heads.eagle3 import Eagle3Network
from specdec_lab.heads.medusa import MedusaHeads
from specdec_lab.heads.mtp import MtpNetwork

NETWORKS = {
    "medusa": lambda target: MedusaHeads(target.signature),
    "eagle": lambda target: EagleNetwork(target.signature),
    "eagle3": Eagle3Network.for_target,
    "mtp": MtpNetwork.for_target,
    "dflash": BlockNetwork.for_target,
    "dspark": BlockNetwork.for_target,
}
COMMON_WORDS = " red, blue, green and yellow."


@cache
def untrained(method, target):
    """Its guesses are random. On a real model a short shortlist lets some be right all the same."""
    with torch.random.fork_rng():
        torch.manual_seed(1)
        network = NETWORKS[method](target)
    if target.vocab_size > 1000:
        adds_the_texts_tokens = method in ("medusa", "eagle")
        words = COMMON_WORDS if adds_the_texts_tokens else ", and"
        network.shortlist = torch.tensor(target.encode(words, chat=False)).unique()
    return network.eval().requires_grad_(False)
