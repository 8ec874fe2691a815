"""`data/peers-1.7b.json`, which holds counts and times but no text, and its tables."""

import json
from typing import Any

from specdec_lab.tools.bench.metrics import BASELINE, Answer, Row, decoder_names, figures, speedup
from specdec_lab.tools.bench.report import format_ratio
from specdec_lab.utils.files import DATA, write_atomically

PATH = DATA / "peers-1.7b.json"
VERSION = 1


def without_text(row: Row) -> dict[str, Any]:
    task, answers = row
    counts = {
        name: [len(answer.tokens), answer.seconds, answer.prefill_seconds, answer.target_passes]
        for name, answer in answers.items()
    }
    return {"task": task, "answers": counts}


def load() -> dict[str, Any]:
    """A record for each format of the weights."""
    return json.loads(PATH.read_bytes())["formats"] if PATH.exists() else {}


def save(weights: str, record: dict[str, Any]) -> None:
    content = {"version": VERSION, "formats": load() | {weights: record}}
    write_atomically(PATH, json.dumps(content) + "\n")


def rows_of(record: dict[str, Any]) -> list[Row]:
    def answer(tokens: int, seconds: float, prefill_seconds: float, passes: int) -> Answer:
        return Answer([0] * tokens, seconds, prefill_seconds, passes)

    return [
        (row["task"], {name: answer(*counts) for name, counts in row["answers"].items()})
        for row in record["rows"]
    ]


def race_table() -> list[list[str]]:
    """Each speed is end to end, and then after prefill."""
    header = ["tokens/s", "ours, plain", "ours, `auto`", "the peer", "`auto` over the peer"]
    lines = [[*header, "over plain, after prefill"]]
    for weights, record in load().items():
        rows = rows_of(record)
        (peer,) = set(decoder_names(rows)) - {BASELINE, "auto"}
        speeds = [
            f"{each.tokens_per_second:.1f} ({each.tokens_per_second_after_prefill:.1f})"
            for each in (figures(rows, name) for name in (BASELINE, "auto", peer))
        ]
        ratios = speedup(rows, "auto", peer), speedup(rows, "auto", BASELINE, after_prefill=True)
        lines.append([weights, *speeds, *map(format_ratio, ratios)])
    return lines


def settings_table() -> list[list[str]]:
    lines = [["beside our", "each peer's fastest setting", "seconds", "KL divergence", "ours"]]
    for weights, record in load().items():
        divergences = record.get("KL divergence", {})
        for name, seconds in record["seconds a request"].items():
            both = [f"{divergences[each]:.2g}" if divergences else "" for each in (name, "auto")]
            lines.append([weights, name, f"{seconds:.1f}", *both])
    return lines
