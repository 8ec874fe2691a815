from specdec_lab.tools.options import Sampling


def test_zero_turns_off_top_k_but_not_top_p():
    """top_p=0 keeps the likeliest token alone, so leaving it out would change the distribution."""
    assert Sampling(0.7, top_k=0, top_p=0, seed=3).enabled() == {"temperature": 0.7, "top_p": 0}
    assert Sampling().enabled() == {}
