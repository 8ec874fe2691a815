import json

import pytest

from specdec_lab.tools.prompts import choose, read_prompts

LINES = [
    {"question_id": 1, "category": "writing", "turns": ["Año\u2028nuevo", "a second turn"]},
    {"question_id": 2, "category": "math", "turns": ["two"]},
    {"question_id": 3, "category": "math_reasoning", "turns": ["three"], "reference": ["3"]},
    {"task": "mine", "prompt": "four"},
    {"prompt": "five"},
]
TASKS = ["mt_bench", "mt_bench", "math_reasoning", "mine", "prompts"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\n \n"])
def test_both_formats_however_they_are_saved(encoding, end, tmp_path):
    text = end.join(json.dumps(line, ensure_ascii=False) for line in LINES)
    (tmp_path / "p.jsonl").write_bytes(text.encode(encoding))
    texts = ["Año\u2028nuevo", "two", "three", "four", "five"]
    assert read_prompts(tmp_path / "p.jsonl") == list(zip(TASKS, texts, strict=True))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"plain text", "line 2 is not JSON"),
        (b"[1]", "line 2 has no prompt"),
        (b'{"turns": []}', "line 2 has no prompt"),
        (b'{"prompt": " "}', "line 2 has no prompt"),
        (b'{"prompt": "a", "task": [1]}', "line 2 needs a task"),
        (b'{"prompt": "\xe9"}', "Save it as UTF-8"),
    ],
)
def test_a_bad_line_is_named(line, message, tmp_path):
    (tmp_path / "p.jsonl").write_bytes(b'{"prompt": "fine"}\n' + line)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / "p.jsonl")


def test_tasks_take_turns():
    prompts = [("a", "1"), ("a", "2"), ("a", "3"), ("b", "4"), ("c", "5")]
    assert [text for _, text in choose(prompts, each=2)] == ["1", "4", "5", "2"]
    assert [text for _, text in choose(prompts, ["b", "a"])] == ["1", "4", "2", "3"]
