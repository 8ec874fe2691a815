from types import SimpleNamespace

import pytest

import specdec_lab as sl
from scripts.gpu.synthetic import byte_tokenizer
from tests.tiny import noisy_copy, tiny, word_tokenizer

ODD_NAME = 'it\'s "a" $(touch x) <b>{draft}'


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """The `clock` fixture goes by name: "target" is expensive, and every other model is cheap."""
    root = tmp_path_factory.mktemp("models")
    size = {"vocab_size": 256, "max_position_embeddings": 1024}
    target = tiny(**size)
    models = {
        "target": target,
        "good": noisy_copy(target, 0.01),
        "useless": tiny(seed=5, **size),
        "padded": tiny(vocab_size=264, max_position_embeddings=1024),
        "short": tiny(vocab_size=256, max_position_embeddings=16),
        "foreign": target,
        "twin": target,
    }
    paths = {name: root / (ODD_NAME if name == "good" else name) for name in models}
    for name, model in models.items():
        model.save_pretrained(paths[name])
        tokenizer = word_tokenizer() if name == "foreign" else byte_tokenizer()
        tokenizer.save_pretrained(paths[name])
    return SimpleNamespace(**{name: str(path) for name, path in paths.items()})


@pytest.fixture
def clock(monkeypatch):
    """Time moves only when a model runs. A pass costs the same up to `memory_bound_tokens`."""
    state = SimpleNamespace(now=0.0, memory_bound_tokens=16, draft_seconds=0.05)
    forward_batch = sl.Model.forward_batch

    def timed_forward_batch(model, requests):
        tokens = sum(len(request.tokens) for request in requests)
        seconds = 1 if model.name.endswith("target") else state.draft_seconds
        state.now += seconds * max(1, tokens / state.memory_bound_tokens)
        return forward_batch(model, requests)

    monkeypatch.setattr(sl.Model, "forward_batch", timed_forward_batch)
    monkeypatch.setattr("specdec_lab.models.device.perf_counter", lambda: state.now)
    for module in "tune.cost_model", "tune.trials", "tune.stages", "tune":
        monkeypatch.setattr(f"specdec_lab.tools.{module}.perf_counter", lambda: state.now)
    return state
