"""The names, arguments and flags that the docs of the last release showed still work."""

import json
import subprocess
import sys
from importlib import import_module
from inspect import signature
from pathlib import Path

import pytest

import specdec_lab as sl
from tests.released import interface

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text(encoding="utf-8"))
HEAD = "weights width budget min_probability"
OPTIONS = {
    "draft": "confidence",
    "self": "exit_layer skip adapter confidence",
    "hierarchical": "lowest escalate_below",
    "ngram": "longest shortest",
    "suffix": "capacity corpus",
    "lookahead": "window candidates from_prompt",
    "adaptive": "rule costs confidence",
    "tree": "width budget shape sampled",
    "auto": "costs head",
    "dspark": f"{HEAD} check_name int8 schedule costs",
    **dict.fromkeys(["medusa", "eagle"], HEAD),
    **dict.fromkeys(["eagle3", "mtp", "dflash"], f"{HEAD} check_name int8"),
    **dict.fromkeys(["exact_match", "intersection"], "confidence"),
}
PATHS = [
    "models.base.Request",
    "drafters.common.chain.fit_vocabulary",
    "course.viz.calculator",
    "course.exercises.check",
    "tools.profiles.choose_profile",
]


def test_every_function_and_class_has_its_parameters_in_their_order():
    present = interface.parameters()
    for name, released in RELEASED["parameters"].items():
        assert present[name].startswith(released), name


def test_every_command_has_its_flags():
    present = interface.flags()
    for command, released in RELEASED["flags"].items():
        assert set(released.split()) <= set(present[command].split())


def test_every_method_has_its_options():
    for method, options in OPTIONS.items():
        assert {"k", *options.split()} <= signature(sl.METHODS[method]).parameters.keys()


@pytest.mark.parametrize("path", PATHS)
def test_a_documented_path(path):
    module, _, name = path.rpartition(".")
    assert callable(getattr(import_module(f"specdec_lab.{module}"), name))


def test_importing_the_package_leaves_the_slow_libraries_for_later():
    code = "import sys, specdec_lab; sys.exit(len({'transformers', 'matplotlib'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", code], check=True)
