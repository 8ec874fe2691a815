"""Write `files/`: one small file of each stored format, with the tiny model that they are for.

Run it in a checkout of the release, so that `specdec_lab` is the released package:

    PYTHONPATH=$PWD python PATH/TO/tests/released/record_files.py
"""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import nbformat
from specdec_lab.bench.practice_server import practice_server
from specdec_lab.classroom import handout
from specdec_lab.cli import main
from specdec_lab.recording import dump_recordings, record
from specdec_lab.training import loop

import specdec_lab as sl
from tests.tiny import byte_tokenizer, tiny

FILES = Path(__file__).with_name("files")
FILES.mkdir()
os.chdir(FILES)

sizes = {"vocab_size": 256, "hidden_size": 16, "num_attention_heads": 2}
module = tiny(**sizes, max_position_embeddings=1024, eos_token_id=list(range(240, 256)))
module.save_pretrained("target")
byte_tokenizer().save_pretrained("target")
target = sl.load("target")


def train(method, out, *options):
    sizes = ["--prompts", "3", "--epochs", "2"]
    return main(["train", method, "--target", "target", "--out", out, *sizes, *options])


def store_and_stop(*arguments, store=loop._store):
    store(*arguments)
    raise KeyboardInterrupt


train("self", "adapter.safetensors", "--exit-layer", "1")
train("medusa", "medusa.safetensors")
train("eagle", "eagle.safetensors")
shutil.rmtree(next(Path().glob("texts-*")))
with patch.object(loop, "_store", store_and_stop):  # leaves its texts and a checkpoint
    train("medusa", "resumed.safetensors")

drafters = {
    "self": sl.make_drafter("self", target, adapter="adapter.safetensors", confidence=0),
    "medusa": sl.make_drafter("medusa", target, weights="medusa.safetensors", least_chance=0),
    "eagle": sl.make_drafter("eagle", target, weights="eagle.safetensors", least_chance=0),
}
drafted = {}
for method, drafter in drafters.items():
    run = sl.generate(target, "Hello", drafter=drafter, max_new_tokens=8, eos_token_id=None)
    drafted[method] = [[verdict.token, verdict.q] for verdict in run.steps[1].verdicts]
Path("first_drafts.json").write_text(json.dumps(drafted) + "\n", encoding="utf-8")

Path("prompts.txt").write_text("Hello\nGoodbye\n", encoding="utf-8")
few = ["--prompts", "prompts.txt", "--max-new-tokens", "8"]
main(
    ["bench", "--target", "target", "--draft", "target", "--no-peers", *few, "--out", "bench.json"]
)
Path("bench.png").unlink()
with practice_server(target) as address:
    main(["bench", "--server", f"plain={address}", "--completions", *few, "--out", "server.json"])

Path("recordings.json").write_text(
    dump_recordings([record(target, target, "Hello", 1.0, 6)]), encoding="utf-8"
)

# A lesson of one cell stands for the released ones, which are large.
lesson = Path("00_start_here.ipynb")
nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell("# 00")]), lesson)
with patch.object(handout, "lessons", lambda: [lesson]):
    main(["init", "handout"])
lesson.unlink()
Path("handout/prompts.jsonl").unlink()
