"""A replay must count what a real run would."""

import pytest

import specdec_lab as sl
from specdec_lab.course.toys import toy_pair
from specdec_lab.tools.tune.engines import ENGINES, Lookup, Setting
from specdec_lab.tools.tune.proposals import EngineLookup, Replayer, engine_drafter, replay


@pytest.mark.slow
@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("temperature", [0, 1])
def test_deterministic_proposals_replay_exactly(name, temperature):
    """With one seed, deterministic proposals leave a sampled text as it is."""
    target, draft = toy_pair()
    engine = ENGINES[name]
    prompt = [0, 1, 3, 4]
    options = {"max_new_tokens": 90, "temperature": temperature, "seed": 3}
    answer = sl.generate(target, prompt, **options)
    sampler = sl.Sampler(temperature)
    drafts = [] if temperature and engine.samples_draft else ["draft"]
    sources = [Setting(8, name) for name in drafts]
    sources += [Setting(8, lookup=lookup) for lookup in engine.lookups]
    for setting in (setting for source in sources for setting in source.at_every_k()):
        drafter = engine_drafter(setting, engine, target, {"draft": draft})
        run = sl.generate(target, prompt, drafter=drafter, **options)
        replayer = Replayer(target, prompt, answer, sampler, samples_draft=False)
        if setting.lookup:
            proposals = replayer.of_lookup(EngineLookup(setting.lookup, 8))
        else:
            proposals = replayer.of_draft(draft)
        after_prefill = sl.Run(run.steps[1:])
        assert replay(proposals, setting.k) == after_prefill.counts, setting


def test_sampled_proposals_replay_with_the_right_acceptance_rate():
    target = sl.ToyModel([0.1, 0.6, 0.3])
    draft = sl.ToyModel([0.5, 0.3, 0.2])
    target.max_positions = draft.max_positions = 4000
    answer = sl.generate(target, [0], max_new_tokens=3000, temperature=1, seed=0)

    def alpha(samples_draft):
        sampler = sl.Sampler(1, seed=1)
        return replay(
            Replayer(target, [0], answer, sampler, samples_draft).of_draft(draft), 3
        ).alpha

    assert alpha(True) == pytest.approx(0.6, abs=0.03)  # the overlap; matching two draws gives 0.29
    assert alpha(False) == pytest.approx(0.1, abs=0.03)  # p of the draft's likeliest token


@pytest.mark.parametrize(
    ("lookup", "text", "draft_tokens"),
    [
        (Lookup(1, 2), (1, 2, 3, 1, 4, 5, 1), [4, 5, 1]),
        (Lookup(1, 2, earliest=True), (1, 2, 3, 1, 4, 5, 1), [2, 3, 1]),
        (Lookup(1, 2, padded=True), (1, 2, 3), [3, 3, 3]),
        (Lookup(2, 2, min_draft_tokens=2), (1, 1, 1), []),
    ],
)
def test_each_engines_way_of_looking_up(lookup, text, draft_tokens):
    target, _ = toy_pair()
    context = sl.Context(text, 9, sl.Sampler(), target, target.new_cache())
    assert EngineLookup(lookup, 3).start(context).propose(context).tokens == draft_tokens


@pytest.mark.parametrize(("method", "temperature"), [("exact_match", 0), ("intersection", 1)])
def test_a_draft_with_another_tokenizer_replays_about_right(method, temperature):
    target, draft = toy_pair()
    options = {"max_new_tokens": 400, "temperature": temperature, "seed": 0}

    def drafter(k):
        return sl.make_drafter(method, target, drafts=[draft], k=k, confidence=0)

    answer = sl.generate(target, [0], **options)
    sampler = sl.Sampler(temperature, seed=1)
    replayed = replay(Replayer(target, [0], answer, sampler, True).of_translation(drafter(1)), 3)
    real = sl.generate(target, [0], drafter=drafter(3), **options)
    assert replayed.alpha == pytest.approx(real.acceptance_rate, abs=0.08 * temperature + 1e-9)
