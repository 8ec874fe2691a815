import pytest

import specdec_lab as sl
from specdec_lab.tools.bench.turns import assert_same_tokens

MODEL = sl.ToyModel([0.4501, 0.4499, 0.1])


@pytest.mark.parametrize(("other", "message"), [([0, 0], "Identical"), ([0, 1], "near-tie")])
def test_equal_outputs_and_near_ties_pass(other, message, capsys):
    assert_same_tokens(MODEL, [0], [0, 0], other)
    assert message in capsys.readouterr().out


@pytest.mark.parametrize(("other", "message"), [([0, 2], "look for a bug"), ([0], "2 tokens")])
def test_anything_else_fails(other, message):
    with pytest.raises(AssertionError, match=message):
        assert_same_tokens(MODEL, [0], [0, 0], other)
