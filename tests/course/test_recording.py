from collections import Counter

import pytest

import specdec_lab as sl
from scripts.record import dump_recordings, record
from specdec_lab.course.recording import load_recordings
from specdec_lab.course.toys import toy_pair
from tests.lossless.distributions import enumerated_distribution, p_value


def verdicts_of(run):
    """Everything that a replay claims to know."""
    return tuple(
        (verdict.kind, None if verdict.kind == "discarded" else verdict.token)
        for step in run.steps
        for verdict in step.verdicts
    )


@pytest.mark.parametrize("k", range(8))
def test_a_greedy_replay_is_the_real_run(k):
    target, draft = toy_pair()
    real = sl.generate(target, "the", drafter=sl.ModelDrafter(draft, k), max_new_tokens=20)
    assert verdicts_of(record(target, draft, "the", 0, 20).replay(k)) == verdicts_of(real)


@pytest.mark.slow
def test_a_sampled_replay_has_the_distribution_of_real_runs():
    target = sl.ToyModel([0.1, 0.6, 0.3], "abc")
    draft = sl.ToyModel([0.5, 0.1, 0.4], "abc")
    other = sl.ToyModel([0.3, 0.3, 0.4], "abc")
    options = {"drafter": sl.ModelDrafter(draft, 2), "max_new_tokens": 4, "temperature": 1}
    expected = enumerated_distribution(lambda: verdicts_of(sl.generate(target, [0], **options)))

    def replays(recorded_draft, count):
        seen = Counter()
        for seed in range(count):
            recording = record(target, recorded_draft, "a", 1, 4, 2 * seed)
            seen[verdicts_of(recording.replay(2, 10**6 + seed))] += 1
        return seen

    assert p_value(replays(draft, 1200), expected) > 0.001
    assert p_value(replays(other, 400), expected) < 1e-6


def test_files_round_trip_and_bad_ones_are_explained(tmp_path):
    path = tmp_path / "mine.json"
    recordings = [record(*toy_pair(), "the", 0.5, 6)]
    text = dump_recordings(recordings)
    path.write_text(text)
    assert load_recordings(path) == recordings
    for damaged, message in (
        (text[:50], "not a whole"),
        (text.replace(": 1,", ": 9,", 1), "Upgrade"),
    ):
        path.write_text(damaged)
        with pytest.raises(ValueError, match=message):
            load_recordings(path)


def test_the_shipped_recordings_fill_a_grid():
    shipped = load_recordings()
    prompts = {recording.prompt for recording in shipped}
    temperatures = {recording.temperature for recording in shipped}
    assert len(shipped) == len(prompts) * len(temperatures) > 10
    for recording in shipped:
        assert recording.replay(4).tokens == [position.token for position in recording.positions]
