"""What a step asks of the host: `python -m tests.device.counts`."""

from statistics import mean

from specdec_lab.tools.tables import markdown_table
from tests.device.methods import LABELS, drafter_for, pair
from tests.device.steps import VOCABULARY, counted_steps
from tests.stand_in import stand_in
from tests.tiny import tiny

SETTINGS = {"greedy": {}, "sampled": {"temperature": 0.8, "top_p": 0.9}}
COLUMNS = ("passes", "synchronisations", "bytes to the host", "launches")  # means over the steps


def measurements(card, label, target, draft):
    cells = []
    for settings in SETTINGS.values():
        drafter = drafter_for(label, target, draft)
        steps = counted_steps(card, target, drafter, count=24, **settings)
        cells += [
            f"{mean(len(step.passes) for step, _ in steps):.1f}",
            f"{mean(used.syncs for _, used in steps):.1f}",
            f"{mean(used.bytes_to_host for _, used in steps):.0f}",
            f"{mean(used.launches for _, used in steps):.0f}",
        ]
    return cells


if __name__ == "__main__":
    with stand_in() as card:
        models = pair(tiny(vocab_size=VOCABULARY, num_hidden_layers=4), device="cuda")
        rows = [[label, *measurements(card, label, *models)] for label in LABELS]
    header = [f"{name}: {column}" for name in SETTINGS for column in COLUMNS]
    print(markdown_table(["method", *header], rows))
