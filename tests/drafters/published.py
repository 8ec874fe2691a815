"""Heads as other programs write them."""

import json
from pathlib import Path

from safetensors.torch import load_file

RECORDED = Path(__file__).with_name("speculators")  # by scripts/record_speculators.py
LOGITS = load_file(RECORDED / "logits.safetensors")
TEXT = LOGITS.pop("text").tolist()

LAYER = "transformer_layer_config"


def edit_config(folder, changes):
    config = json.loads((folder / "config.json").read_text())
    for key, value in changes.items():
        config[key] = config[key] | value if isinstance(config.get(key), dict) else value
    kept = {key: value for key, value in config.items() if value != "absent"}
    (folder / "config.json").write_text(json.dumps(kept))
