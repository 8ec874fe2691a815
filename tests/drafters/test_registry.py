import pytest
import torch

import specdec_lab as sl
from specdec_lab.course.toys import toy_pair


@pytest.mark.parametrize("method", sl.METHODS)
def test_an_unknown_option_is_refused_with_a_list_of_the_known_ones(method):
    target, draft = toy_pair()
    with pytest.raises(TypeError, match=r"has no option 'depht'. Choose from: .*\bk\b"):
        sl.make_drafter(method, target, drafts=[draft], depht=3)


def test_a_type_error_inside_a_method_is_not_taken_for_an_unknown_option(monkeypatch):
    def broken(*arguments, **options):
        raise TypeError("helper() got an unexpected keyword argument 'longest'")

    monkeypatch.setattr("specdec_lab.drafters.ngram.whole_number", broken)
    with pytest.raises(TypeError, match="helper"):
        sl.make_drafter("ngram", toy_pair()[0], longest=3)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((method, {"k": 10**9}) for method in sl.METHODS),
        ("adaptive", {"k": 1000}),
        ("ngram", {"longest": 10**6}),
        ("lookahead", {"window": 10**8}),
        ("lookahead", {"window": 1000, "k": 1000}),
        ("lookahead", {"candidates": 10**8}),
        ("tree", {"width": 10**9}),
    ],
    ids=str,
)
def test_a_size_past_the_limit_is_refused_with_the_limit(method, options):
    target, draft = toy_pair()
    with pytest.raises(ValueError, match=r"past the limit. Keep to \d+ or less"):
        sl.make_drafter(method, target, drafts=[draft], **options)


@pytest.mark.parametrize("options", [{"max_new_tokens": 7}, {"stop": "mat"}], ids=str)
def test_a_drafter_is_told_the_whole_answer_once_even_inside_a_hierarchy(options):
    told = []

    class Listener(sl.NgramDrafter):
        def finish(self, context):
            told.append(list(context.tokens))

    target, draft = toy_pair()
    tiers = sl.make_drafter("hierarchical", target, drafts=[draft], lowest=Listener())
    for drafter in Listener(), tiers:
        told.clear()
        run = sl.generate(target, "the", drafter=drafter, **options)
        assert told == [target.encode("the") + run.tokens]


def test_suffix_drafts_from_a_corpus_and_from_the_last_token_of_an_answer():
    target = sl.ToyModel(
        [[0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1], [1, 0, 0, 0]], ["a", "b", "c", "d"]
    )
    for corpus, accepted in ([], 0), (["a b c d"], 1), ([[0, 1, 2, 3]], 1):
        drafter = sl.make_drafter("suffix", target, corpus=corpus, shared=True)
        assert sl.generate(target, "a", drafter=drafter, max_new_tokens=3).accepted == accepted
        assert list(*drafter.store.texts.values()) == [0, 1, 2, 3]
    with pytest.raises(TypeError, match="list of texts"):
        sl.make_drafter("suffix", target, corpus="a b")


def test_a_snapshot_has_its_own_tensors_and_may_hold_itself():
    drafter = sl.NgramDrafter()
    drafter.learnt = {"counts": torch.zeros(2)}
    drafter.learnt["all"] = drafter.learnt
    learnt = drafter.snapshot().learnt
    learnt["counts"] += 1
    assert learnt["all"] is learnt and not drafter.learnt["counts"].any()
