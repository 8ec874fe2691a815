"""Time `auto` against the fastest peer at its best setting, and measure what their formats change.

The peers are installed into FOLDER, where their exports and their best settings are kept.
It takes about an hour on two cores, and has been run on Linux. Run nothing else meanwhile.
"""

import argparse
import json
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import specdec_lab as sl
from scripts import measure_quantization as quality
from scripts.peers import programs, recording
from scripts.peers.programs import Setting, running
from scripts.peers.search import BUILDS, NEW_TOKENS, Prompts, search, trial
from specdec_lab.tools.bench.benchmark import encode_prompts, interleave, ours
from specdec_lab.tools.bench.metrics import BASELINE, Contender
from specdec_lab.tools.profiles import LARGEST, SMALLEST, describe_machine
from specdec_lab.tools.prompts import choose, read_prompts
from specdec_lab.tools.tables import markdown_table
from specdec_lab.utils.files import write_atomically

QUESTIONS_A_TASK = 3


def best_settings(weights: str, prompts: Prompts, folder: Path) -> list[Setting]:
    path = folder / f"best-{weights}.json"
    if not path.exists():
        best = [search(builds, prompts, folder) for builds in BUILDS[weights].values()]
        write_atomically(path, json.dumps(list(map(asdict, best))))
    return list(map(Setting.from_record, json.loads(path.read_bytes())))


def race(
    target: sl.Model, draft: sl.Model, peer: Setting, prompts: Prompts, folder: Path
) -> list[dict[str, Any]]:
    auto = sl.make_drafter("auto", target, drafts=[draft])
    with running(peer.build, folder) as worker:
        contenders: list[Contender] = [ours(target, {BASELINE: None, "auto": auto})]
        contenders.append(partial(worker.answer, peer))
        rows = list(interleave(contenders, prompts, NEW_TOKENS))
    if any(answers["auto"].tokens != answers[BASELINE].tokens for _, answers in rows):
        raise SystemExit("auto's text differs from plain decoding's.")
    return list(map(recording.without_text, rows))


def divergences(target: sl.Model, settings: list[Setting], folder: Path) -> dict[str, float]:
    """The mean KL divergence of each decoder's weights from the original's."""
    original = sl.load(LARGEST, device="cpu")
    windows = quality.windows_of(original.encode(quality.survey_text(original), chat=False))
    reference = quality.log_probs(original, windows)
    log_probs = {"auto": quality.log_probs(target, windows)}
    for setting in settings:
        path = folder / "logits.npy"
        build = replace(setting.build, drafter="none")
        with running(build, folder) as worker:
            worker.ask("score", windows[:, :-1].tolist(), str(path))
        logits = torch.from_numpy(np.load(path))[:, -quality.SCORED :]
        log_probs[str(setting)] = logits.flatten(0, 1).log_softmax(-1)
    return {
        name: float(quality.divergences(each, reference).mean()) for name, each in log_probs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.peers", description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--formats", nargs="+", choices=BUILDS, default=list(BUILDS))
    args = parser.parse_args()
    folder = args.folder.resolve()
    questions = even_numbered(args.questions, folder)
    programs.install(folder)

    draft = sl.load(SMALLEST, device="cpu", quantize="int8")
    timed = encode_prompts(choose(questions, each=QUESTIONS_A_TASK), draft, NEW_TOKENS)
    for_search = encode_prompts(choose(questions[::-1], each=1), draft, NEW_TOKENS)
    best = {weights: best_settings(weights, for_search, folder) for weights in args.formats}
    for weights, settings in best.items():
        quantize = None if weights == "bfloat16" else weights
        target = sl.load(LARGEST, device="cpu", quantize=quantize)
        record: dict[str, Any] = {"machine": describe_machine(target.device) | programs.VERSIONS}
        if quantize:
            record["KL divergence"] = divergences(target, settings, folder)
        seconds = record["seconds a request"] = trial(settings, for_search, folder)
        peer = min(settings, key=lambda each: seconds[str(each)])
        record["rows"] = race(target, draft, peer, timed, folder)
        recording.save(weights, record)
        header, *lines = recording.race_table()
        print(markdown_table(header, lines), flush=True)


def even_numbered(path: Path, folder: Path) -> list[tuple[str, Any]]:
    """The published figures are of that half of Spec-Bench."""
    lines = path.read_text(encoding="utf-8").splitlines()
    folder.mkdir(parents=True, exist_ok=True)
    half = folder / "questions.jsonl"
    even = [line for line in lines if json.loads(line)["question_id"] % 2 == 0]
    write_atomically(half, "\n".join(even))
    return read_prompts(half)


if __name__ == "__main__":
    main()
