"""The documented interface, as names in order. In a release's checkout, this prints its JSON."""

import json
from inspect import isfunction, signature

import specdec_lab as sl
from specdec_lab.__main__ import make_parser

THEORY = "expected_tokens speedup arithmetic best_k break_even pass_seconds tier_cost"


def parameters():
    """Of each exported function and class, and of `theory` and `costs`."""
    exported = {name: getattr(sl, name) for name in sl.__all__}
    exported |= {f"theory.{name}": getattr(sl.theory, name) for name in THEORY.split()}
    exported |= {f"costs.{name}": getattr(sl.costs, name) for name in ("Costs", "measure_costs")}
    exported["stream"] = sl.generate  # it hands on the same options
    return {
        name: " ".join(signature(value).parameters)
        for name, value in exported.items()
        if isfunction(value) or isinstance(value, type)
    }


def flags():
    (commands,) = (action.choices for action in make_parser()._actions if action.choices)
    return {name: " ".join(parser._option_string_actions) for name, parser in commands.items()}


if __name__ == "__main__":
    print(json.dumps({"parameters": parameters(), "flags": flags()}, indent=1))
