"""The docs' examples run, their figures are the recordings', and their links lead somewhere."""

import re

import pytest

import specdec_lab as sl
from scripts.performance_tables import PAGE, TABLE, with_tables
from specdec_lab.course import toy_pair
from tests.notebooks import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "data" / "README.md"]


def read(path):
    return path.read_text(encoding="utf-8")


def run_examples(page):
    names = {}
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", read(ROOT / "docs" / page))), names)
    return names


@pytest.mark.slow
def test_the_example_drafters_pass_the_audit(capsys):
    run_examples("adding-a-method.md")
    assert capsys.readouterr().out.count("Lossless in all") == 2
    assert sl.audit(run_examples("architecture.md")["RepeatDrafter"]())


def test_observe_keeps_its_contract():
    target, _ = toy_pair()
    calls = []

    class Watcher(sl.Drafter):
        def propose(self, context):
            calls.append("propose")
            self.root = context.tokens[-1]
            return sl.Draft.chain([1, 2])

        def observe(self, draft, path, output):
            calls.append(len(draft.nodes))
            if draft.nodes:
                assert output.logits.equal(target.score([self.root, *draft.tokens]))
            else:
                assert (path, len(output.logits)) == ([], 1)

    sl.generate(target, [0, 3], drafter=Watcher(), max_new_tokens=9, temperature=0.5, seed=0)
    assert calls[:3] == [0, "propose", 2]


def test_the_performance_tables_are_the_recordings():
    page = read(PAGE)
    assert with_tables(page) == page, "run python -m scripts.performance_tables"
    assert "|" not in TABLE.sub("", page)


def test_the_readmes_headline_is_in_those_tables():
    headline = re.search(r"\*\*([\d.]+x)\*\*", read(ROOT / "README.md"))[1]
    assert re.search(rf"(?m)^\| bfloat16 \|.*\| {headline} \S+ \|[^|]+\|$", read(PAGE))


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", read(path))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        path = page.parent / file if file else page
        assert path.exists(), file
        assert not anchor or path.suffix != ".md" or anchor in anchors(path), f"{file}#{anchor}"
