import random
import re

import pytest
import torch

import specdec_lab as sl
from specdec_lab.course.exercises import gallery
from specdec_lab.course.toys import two_back_pair
from specdec_lab.tools.audit import cases, depth
from specdec_lab.verify import residual
from tests.tiny import tiny

pytestmark = pytest.mark.slow


def sound_rule(p, q, token, sampler):
    return token if sampler.toss(p[token] / q[token]) else sampler.pick(residual(p, q))


class WithdrawsUnlikely(sl.Drafter):
    """Withdraws a draft token whose q is low."""

    def __init__(self, target, draft):
        self.draft = draft

    def propose(self, context):
        draft = sl.Draft()
        q = context.sampler.probs(self.draft.score(context.tokens)[-1])
        token = context.sampler.pick(q)
        if q[token] >= 0.25:
            draft.add(token, q)
        return draft


class RefusesTarget(WithdrawsUnlikely):
    def start(self, context):
        raise ValueError("Not my target.")


def test_a_sound_drafter():
    report = sl.audit(lambda target, draft: sl.ModelDrafter(draft, 2))
    assert report and report.exact and report.counter_example is None
    assert report.acceptance < report.twin_acceptance == 1
    assert "Lossless in all" in repr(report) and "tested to depth 2" in repr(report)
    assert report.depth_covered == report.depth_drafted == 2 and not report.inconclusive
    assert report.picture()._repr_png_()


def test_a_biased_drafter_gets_the_smallest_counter_example():
    report = sl.audit(WithdrawsUnlikely)
    expected, found = report.counter_example.differing()
    assert not report and report.counter_example.case.length == 3
    second = [sum(prob for text, prob in found.items() if text[1] == token) for token in range(3)]
    assert second == pytest.approx([0.12, 0.72, 0.16])
    assert "Not lossless" in repr(report) and "q = [0.5, 0.3, 0.2]" in repr(report)


def test_rules():
    def resample_from_p(p, q, token, sampler):
        return token if sampler.toss(p[token] / q[token]) else sampler.pick(p)

    assert sl.audit(rule=sound_rule).lossless
    report = sl.audit(rule=resample_from_p)
    assert report.counter_example.found == pytest.approx({(0,): 0.48, (1,): 0.52})
    matching = sl.audit(rule=lambda p, q, token, sampler: sampler.pick(p))
    assert matching.lossless and matching.twin_acceptance < 0.6


def test_a_slight_bias_is_found_exactly():
    assert not sl.audit(rule=lambda p, q, token, sampler: sound_rule(p * 1.001, q, token, sampler))


@pytest.mark.parametrize("source", ["random", "torch", "own", "sampler"])
def test_other_random_numbers_are_noticed_and_sampled(source):
    own_rng = random.Random(0)

    def rule_with(resample):
        def rule(p, q, token, sampler):
            rng = {"random": random, "own": own_rng, "sampler": sampler.random}.get(source)
            uniform = rng.random() if rng else torch.rand(())
            return token if uniform < p[token] / q[token] else sampler.pick(resample(p, q))

        return rule

    python_state = random.getstate()
    torch_state = torch.get_rng_state()
    right = sl.audit(rule=rule_with(residual), samples=600)
    wrong = sl.audit(rule=rule_with(lambda p, q: q), samples=600)
    assert right.counter_example is None and not right.exact
    assert wrong.counter_example and not wrong.inconclusive
    assert random.getstate() == python_state and torch.equal(torch.get_rng_state(), torch_state)


def test_rare_use_of_its_own_random_numbers_is_not_taken_for_bias():
    for seed in range(5):
        rng = random.Random(seed)

        def rule(p, q, token, sampler, rng=rng):
            nearly_p = 0.9 * p + 0.1 * q
            token = sampler.pick(nearly_p)
            keep = rng.random() < p[token] / nearly_p[token]
            return token if keep else sampler.pick(residual(p, nearly_p))

        assert sl.audit(rule=rule, samples=100).counter_example is None


def rule_with_global_rng(resample):
    def rule(p, q, token, sampler):
        return token if random.random() < p[token] / q[token] else sampler.pick(resample(p, q))

    return rule


def test_too_few_samples_are_inconclusive_and_the_advised_number_is_enough():
    from_p = rule_with_global_rng(lambda p, q: p)
    report = sl.audit(rule=rule_with_global_rng(residual), samples=100)
    assert report.inconclusive and not report and not report.lossless
    advised = int(re.search(r"Pass samples=(\d+)", repr(report))[1])

    right = sl.audit(rule=rule_with_global_rng(residual), samples=advised)
    assert right and not right.exact and "had to be sampled" in repr(right)
    assert right.detectable_bias <= 0.1 and advised <= 2000
    assert sl.audit(rule=from_p, samples=advised).counter_example
    assert not sl.audit(rule=from_p, samples=100)


class NeedsLongBudget(sl.Drafter):
    """Misreports its q, but drafts only when at least `min_remaining` tokens remain."""

    def __init__(self, draft, min_remaining):
        self.draft = draft
        self.min_remaining = min_remaining

    def propose(self, context):
        draft = sl.Draft()
        q = context.sampler.probs(self.draft.score(context.tokens)[-1])
        if context.remaining_tokens >= self.min_remaining:
            draft.add(int(q.argmax()), q)
        return draft


def test_a_drafter_that_needs_a_long_budget_is_caught_or_refused():
    assert sl.audit(lambda target, draft: NeedsLongBudget(draft, 3)).counter_example
    assert sl.audit(lambda target, draft: NeedsLongBudget(draft, 20)).counter_example.found
    with pytest.raises(ValueError, match="proposed no draft token"):
        sl.audit(lambda target, draft: NeedsLongBudget(draft, 1000))


def test_a_crash_in_a_long_text_is_a_finding():
    class CrashesInLongText(sl.Drafter):
        def propose(self, context):
            return sl.Draft.chain([([0] * 50)[len(context.tokens)]])

    report = sl.audit(CrashesInLongText())
    assert not report and "IndexError" in repr(report) and report.picture()._repr_png_()


def test_a_decoder_may_yield_its_tokens():
    report = sl.audit(decoder=lambda *arguments: iter(gallery.ResamplesFromP()(*arguments)))
    assert report.counter_example.found and not report.counter_example.error


def test_a_crash_is_a_finding():
    def decoder(target, draft, prompt, count, sampler):
        return [prompt[99]]

    report = sl.audit(decoder=decoder)
    assert not report and "IndexError" in repr(report)
    assert report.picture()._repr_png_()


@pytest.fixture
def deep_only(monkeypatch):
    """Leaves one small case, since they take most of the time and these faults pass them."""
    first = next(cases.text_cases(0))
    monkeypatch.setattr(cases, "text_cases", lambda undrafted_tokens: [first])


class BonusFromDraft(gallery.CorrectDecoder):
    """After `depth` accepted tokens, by default K, it samples the bonus token from the draft."""

    def __init__(self, k, depth=None):
        super().__init__(k)
        self.depth = depth or k

    def __call__(self, target, draft, prompt, count, sampler):
        self.draft = draft
        return super().__call__(target, draft, prompt, count, sampler)

    def draft_length(self, remaining_tokens):
        self.drafted = super().draft_length(remaining_tokens)
        return self.drafted

    def target_probs(self, logits, text, block, sampler):
        if len(block) == self.drafted == self.depth and not sampler.greedy:
            logits = self.draft.score(text + block, last=1)[0]
        return super().target_probs(logits, text, block, sampler)


class Growing(BonusFromDraft):
    """Drafts one token more at each step, up to K."""

    def __call__(self, *arguments):
        self.drafted = 0
        return super().__call__(*arguments)

    def draft_length(self, remaining_tokens):
        self.drafted = min(self.drafted + 1, self.k, remaining_tokens - 1)
        return self.drafted


class DeepOnlyInLongBudget(BonusFromDraft):
    def draft_length(self, remaining_tokens):
        return super().draft_length(
            remaining_tokens if remaining_tokens > 20 else min(remaining_tokens, 2)
        )


class UnfilteredBonus(gallery.CorrectDecoder):
    def target_probs(self, logits, text, block, sampler):
        plain = len(block) == self.k and not sampler.greedy
        return (
            logits.double().softmax(-1)
            if plain
            else super().target_probs(logits, text, block, sampler)
        )


class GreedyBonusFromDraft(BonusFromDraft):
    def target_probs(self, logits, text, block, sampler):
        if len(block) == self.k and sampler.greedy:
            logits = self.draft.score(text + block, last=1)[0]
        return sampler.probs(logits, text + block)


def one_pass_a_token(target, draft, prompt, count, sampler):
    """K = 5 with no cache, and a bonus token from the draft."""
    text = list(prompt)
    end = len(prompt) + count

    def probs(model, tokens):
        return sampler.probs(model.score(tokens, last=1)[0], tokens)

    while len(text) < end:
        draft_tokens = []
        draft_probs = []
        for _ in range(min(5, end - len(text) - 1)):
            draft_probs.append(probs(draft, text + draft_tokens))
            draft_tokens.append(sampler.pick(draft_probs[-1]))
        for token, q in zip(draft_tokens, draft_probs, strict=True):
            p = probs(target, text)
            text.append(sampler.pick(p) if sampler.greedy else sound_rule(p, q, token, sampler))
            if text[-1] != token:
                break
        else:
            text.append(sampler.pick(probs(draft if len(draft_tokens) == 5 else target, text)))
    return text[len(prompt) :]


def test_a_wrong_bonus_token_after_four_draft_tokens_is_found():
    report = sl.audit(decoder=BonusFromDraft(4))
    expected, found = report.counter_example.differing()
    assert not report and not report.inconclusive
    assert (expected[(0,) * 5], found[(0,) * 5]) == pytest.approx((0.1, 0.5))
    assert "every new token but number 5" in repr(report) and report.picture()._repr_png_()


@pytest.mark.parametrize(
    "decoder",
    [
        pytest.param(BonusFromDraft(16), id="K=16"),
        pytest.param(BonusFromDraft(6, depth=4), id="cut short by the budget"),
        pytest.param(Growing(5), id="growing"),
        pytest.param(DeepOnlyInLongBudget(4), id="only in a long budget"),
        pytest.param(UnfilteredBonus(4), id="only under filters"),
        pytest.param(GreedyBonusFromDraft(4), id="only when greedy"),
        pytest.param(one_pass_a_token, id="one pass a token"),
    ],
)
def test_a_wrong_bonus_token_is_found_at_any_depth(decoder, deep_only):
    found = sl.audit(decoder=decoder).counter_example
    assert found and found.error is None and found.samples is None


def test_a_deep_fault_is_found_by_sampling_too(deep_only):
    class WithGlobalRng(BonusFromDraft):
        def verify_token(self, p, q, token, sampler):
            random.random()
            return super().verify_token(p, q, token, sampler)

    found = sl.audit(decoder=WithGlobalRng(4), samples=200).counter_example
    assert found.samples == 200 and list(found.case.free) == [4]


def test_a_sound_decoder_is_covered_to_its_depth(deep_only):
    report = sl.audit(decoder=gallery.CorrectDecoder(5))
    assert report and report.exact and report.depth_covered == report.depth_drafted == 5


class Comb(sl.Drafter):
    """A tree five deep, with a leaf beside each node of its spine. The last q is misreported."""

    def __init__(self, target, draft):
        self.draft = draft

    def propose(self, context):
        draft = sl.Draft()
        spine = -1
        text = list(context.tokens)
        for level in range(1, min(5, context.remaining_tokens) + 1):
            q = context.sampler.probs(self.draft.score(text, last=1)[0], text)
            text.append(int(q.argmax()) if level == 5 else context.sampler.pick(q))
            parent = spine
            spine = draft.add(text[-1], q, parent=parent)
            draft.add(1, parent=parent)
        return draft


def test_a_fault_at_the_bottom_of_a_tree_is_found(deep_only):
    assert list(sl.audit(Comb).counter_example.case.free) == [5]


class Fixed(sl.Drafter):
    def __init__(self, tokens):
        self.tokens = tokens

    def propose(self, context):
        return sl.Draft.chain(self.tokens)


def test_the_text_follows_a_drafter_that_ignores_the_draft_model(deep_only):
    report = sl.audit(Fixed([1, 0, 0, 1, 1]))
    assert report and report.depth_covered == 5


def test_a_draft_deeper_than_the_limit_is_inconclusive(deep_only, monkeypatch):
    monkeypatch.setattr(depth, "MAX_DEPTH", 3)
    report = sl.audit(decoder=BonusFromDraft(6))
    assert report.inconclusive and not report and report.counter_example is None
    assert (report.depth_covered, report.depth_drafted) == (3, 6)
    assert "drafts to depth 6, but was tested only to depth 3" in repr(report)


def test_a_drafter_that_avoids_every_uncertain_token_is_inconclusive(deep_only):
    class OnlyWhenCertain(WithdrawsUnlikely):
        def propose(self, context):
            q = context.sampler.probs(self.draft.score(context.tokens, last=1)[0])
            return sl.Draft.chain([int(q.argmax())] * int(q.max() > 0.999))

    report = sl.audit(OnlyWhenCertain)
    assert report.inconclusive and (report.depth_covered, report.depth_drafted) == (0, 1)


def test_a_depth_that_few_samples_reach_is_not_covered(deep_only):
    class SeldomDeep(gallery.CorrectDecoder):
        def draft_length(self, remaining_tokens):
            return min(remaining_tokens - 1, 3 if random.random() < 0.2 else 1)

    report = sl.audit(decoder=SeldomDeep(), samples=100)
    assert report.inconclusive and report.depth_covered < report.depth_drafted == 3


class OwnVocabulary(sl.Drafter):
    def propose(self, context):
        draft = sl.Draft()
        draft.add(0, q=torch.full((8,), 1 / 8))
        return draft


@pytest.mark.parametrize(
    ("drafter", "cause"), [(Fixed([198]), "proposed id 198"), (OwnVocabulary(), "q over 8 tokens")]
)
def test_ids_that_do_not_fit_are_inconclusive(drafter, cause):
    report = sl.audit(drafter)
    assert report.inconclusive and not report and report.counter_example is None
    assert cause in repr(report) and "target=" in repr(report)
    assert "Not lossless" not in repr(report) and report.depth_covered is None


def test_a_negative_id_fits_no_vocabulary_and_is_a_failure():
    assert sl.audit(Fixed([-1])).counter_example.error


def test_tiny_models_of_the_callers():
    target, draft = (
        sl.load(tiny(seed=seed, vocab_size=2, initializer_range=0.1)) for seed in (0, 1)
    )
    assert sl.audit(decoder=gallery.CorrectDecoder(), target=target, draft=draft)
    assert not sl.audit(decoder=gallery.ResamplesFromP(), target=target, draft=draft)
    deep = sl.audit(decoder=BonusFromDraft(5), target=target, draft=draft)
    assert list(deep.counter_example.case.free) == [5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one"),
        ({"drafter": sound_rule}, "rule=f, for"),
        ({"rule": 3}, "not a rule"),
        ({"drafter": lambda target, draft: None}, "must return a Drafter"),
        ({"drafter": sl.ForcedDrafter()}, "proposed no draft token"),
        ({"drafter": RefusesTarget(None, None)}, "Pass the tiny target="),
        ({"drafter": WithdrawsUnlikely, "target": sl.ToyModel([0.1] * 10)}, "too many"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sl.audit(**arguments)


def test_one_broken_decoder_raises_acceptance_and_two_only_lower_it():
    target, draft = two_back_pair()

    def acceptance(kind, draft):
        decoder = kind()
        decoder(target, draft, [0], 800, sl.Sampler(1, top_k=2, seed=0))
        return decoder.acceptance

    assert acceptance(gallery.UnfilteredQ, draft) > acceptance(gallery.CorrectDecoder, draft) + 0.07
    assert acceptance(gallery.CorrectDecoder, target) == 1
    assert all(acceptance(kind, target) < 0.9 for kind in (gallery.StaleCache, gallery.MatchOnly))


@pytest.mark.parametrize("cause", gallery.CAUSES)
def test_each_broken_decoder_shows_its_fault(cause):
    kind = gallery.CAUSES[cause]
    assert sl.audit(decoder=kind()).lossless == (cause in ("stale cache", "match only"))
    for letter, patient in gallery.BROKEN_DECODERS.items():
        report = gallery.diagnose(letter, cause)
        assert (report.status == "passed") == (patient is kind) == ("def " in report.message)


def test_a_diagnosis_may_be_typed_in_any_case_and_with_any_separator():
    assert gallery.diagnose(" a", "`Resamples_from-P` ").status == "passed"


def test_a_decoder_that_returns_the_prompt_too_is_told_so():
    def with_prompt(target, draft, prompt, *rest, **options):
        return [*prompt, *gallery.CorrectDecoder()(target, draft, prompt, *rest, **options)]

    assert "without the prompt" in str(sl.audit(decoder=with_prompt))


def test_a_biased_drafter_is_told_the_conditions_and_a_biased_rule_is_not():
    class WrongQ(sl.Drafter):
        def propose(self, context):
            size = context.target.vocab_size
            draft = sl.Draft()
            draft.add(0, torch.full((size,), 1 / size))
            return draft

    assert "not drawn from the q that it carries" in str(sl.audit(WrongQ()))
    assert "q that it carries" not in str(sl.audit(rule=lambda p, q, token, sampler: token))


def test_a_crash_is_shown_with_its_traceback_and_is_not_called_bias():
    class Crashes(sl.Drafter):
        def propose(self, context):
            return self.a_misspelt_name

    report = sl.audit(Crashes())
    assert not report and "Not lossless" not in repr(report) and "factory" not in repr(report)
    assert "in propose" in repr(report) and "return self.a_misspelt_name" in repr(report)


def test_a_drafter_that_keeps_a_table_is_told_to_come_from_a_factory():
    class KeepsTokens(sl.Drafter):
        def __init__(self):
            self.seen = set()

        def propose(self, context):
            self.seen.update(context.tokens)
            return sl.Draft.chain([max(self.seen)])

    report = sl.audit(KeepsTokens())
    assert not report and "Pass a factory" in repr(report) and "its ids" not in repr(report)
    assert sl.audit(lambda target, draft: KeepsTokens())
