"""Methods with options other than their defaults."""

import specdec_lab as sl
from tests.tiny import TreeDrafter, linear_costs

# Texts are five tokens long: a tier reads the prompt alone, and speculates only after that.
SETTINGS = {"temperature": 1.1, "top_k": 2, "repetition_penalty": 1.5}
# From a middle tier and a smallest draft to a method and its options.
VARIANTS = {
    "three tiers": lambda m, s: ("hierarchical", {"drafts": [s, m], "k": [1, 3]}),
    "four tiers": lambda m, s: ("hierarchical", {"drafts": [s, m], "lowest": "ngram", "k": 3}),
    "a tree below": lambda m, s: ("hierarchical", {"drafts": [m], "lowest": TreeDrafter(s, False)}),
    "lookahead below": lambda m, s: (
        "hierarchical",
        {"drafts": [m], "lowest": sl.LookaheadDrafter(1, window=2)},
    ),
    "self below": lambda m, s: ("hierarchical", {"drafts": [m], "lowest": "self"}),
    "by acceptance": lambda m, s: ("adaptive", {"drafts": [s], "rule": "acceptance"}),
    "by confidence": lambda m, s: ("adaptive", {"drafts": [s], "rule": "confidence"}),
    "by cost, pausing": lambda m, s: ("adaptive", {"drafts": [s], "costs": linear_costs(c=0.45)}),
}


def make(variant, target, middle, small):
    if variant == "escalating":
        tier = sl.HierarchicalDrafter(middle, sl.ModelDrafter(small, 1), 2)
        return sl.EscalatingDrafter([sl.ModelDrafter(small, 1), tier], 0.9, window=1, patience=1)
    method, options = VARIANTS[variant](middle, small)
    return sl.make_drafter(method, target, **options)
