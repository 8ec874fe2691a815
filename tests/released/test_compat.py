"""The old spellings in `_compat.py` do what they did, and the project itself uses none of them."""

import dataclasses
import importlib
import pickle
import re
import subprocess
import sys

import pytest

import specdec_lab as sl
from specdec_lab._compat import RENAMED
from specdec_lab.course.exercises import gallery
from specdec_lab.course.toys import toy_pair
from tests.notebooks import NOTEBOOKS, ROOT
from tests.tiny import tiny
from tests.trained import untrained

OLD_MODULES = [old for old in RENAMED if ":" not in old]


@pytest.mark.parametrize("old", OLD_MODULES)
def test_an_old_path_gives_the_same_module_however_it_is_imported(old):
    new = importlib.import_module(f"specdec_lab.{RENAMED[old]}")
    parent, _, child = f"specdec_lab.{old}".rpartition(".")
    assert getattr(__import__(parent, fromlist=[child]), child) is new
    assert importlib.import_module(f"specdec_lab.{old}") is new


@pytest.mark.parametrize("key", [key for key in RENAMED if re.fullmatch(r"[\w.]+:\w+", key)])
def test_an_old_name_can_be_imported(key):
    module, name = key.split(":")
    assert getattr(importlib.import_module(f"specdec_lab.{module}"), name) is not None


def test_a_name_that_never_existed_is_still_an_error():
    for module in "nothing", "bench.nothing":
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(f"specdec_lab.{module}")
    assert not hasattr(sl, "nothing")
    assert not hasattr(sl.verify, "nothing")


def test_a_context_still_has_room():
    target, _ = toy_pair()
    rest = {"sampler": sl.Sampler(), "target": target, "cache": target.new_cache()}
    context = sl.Context(tokens=(0,), room=5, **rest)
    assert context.room == context.remaining_tokens == 5
    assert dataclasses.replace(context, room=2).remaining_tokens == 2
    assert dataclasses.replace(context, tokens=(1,)).room == 5


@pytest.mark.parametrize("method", ["medusa", "eagle"])
def test_learned_drafters_still_take_least_chance(method):
    target = sl.load(tiny())
    options = {"weights": untrained(method, target), "least_chance": 0.25}
    for drafter in (
        sl.make_drafter(method, target, **options),
        sl.METHODS[method](target, [], **options),
    ):
        assert drafter.least_chance == drafter.min_probability == 0.25
        drafter.least_chance = 0.5
        assert drafter.min_probability == 0.5


def test_a_pickle_that_names_an_old_path_opens():
    assert pickle.loads(b"cspecdec_lab.toys\ntoy_pair\n.") is toy_pair


def test_a_fresh_import_loads_only_the_core_and_reaches_the_rest_on_demand():
    code = """
import sys
import specdec_lab as sl
ours = [name for name in sys.modules if name.startswith("specdec_lab")]
assert len(ours) < 32, ours
assert not {"matplotlib", "transformers"} & set(sys.modules)
assert sl.theory.expected_tokens(1, 2) == 3
assert len(sl.toys.toy_pair()) == 2
from specdec_lab import *
assert "matplotlib" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_project_itself_uses_no_old_path():
    old_path = re.compile(rf"specdec_lab\.({'|'.join(map(re.escape, OLD_MODULES))})\b")
    sources = [*(ROOT / "specdec_lab").rglob("*.py"), *(ROOT / "scripts").rglob("*.py")]
    for path in [*sources, *NOTEBOOKS, *(ROOT / "docs").glob("*.md")]:
        assert not old_path.search(path.read_text(encoding="utf-8")), path


def test_a_method_overridden_under_its_old_name_still_takes_effect():
    class DraftsNothing(gallery.Sound):
        def how_many(self, room):
            return min(0, super().how_many(room=room))

    target, draft = toy_pair()
    for decoder, drafts in (DraftsNothing(), False), (gallery.Sound(), True):
        decoder(target, draft, [0], 8, sl.Sampler())
        assert bool(decoder.tested) == drafts
    assert gallery.ResamplesFromP.settle is gallery.ResamplesFromP.verify_token


def test_a_mixins_own_subclass_hook_still_runs():
    class Registered:
        def __init_subclass__(cls, label):
            cls.label = label

    class Mine(sl.Model, Registered, label="mine"):
        pass

    assert Mine.label == "mine"
