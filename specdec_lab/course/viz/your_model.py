"""The figures of lesson 13."""

from specdec_lab.course.viz.debugging import flowchart
from specdec_lab.course.viz.explorer import Explorer

DEPLOYMENT = [
    (
        "Take a sample of real prompts, and split it in two",
        "Half to choose with, and half held out",
        "Acceptance depends on the text, so nobody else's prompts will do.",
    ),
    (
        "The target answers each prompt once. Each draft reads the answers.",
        "A hit or a miss at every token",
        "Lossless speculation does not change the text, so one answer serves every draft and K.",
    ),
    (
        "Replay each draft at each K, and put in the cost of each pass",
        "An expected speed-up for every setting",
        "The counts of passes hold on any hardware. The costs are timed at your concurrency.",
    ),
    (
        "Race the best setting against plain decoding on the held-out half",
        "Speculation on, or off",
        "The best of many settings is partly lucky, so it must prove itself on other prompts.",
    ),
    (
        "Start the engine with that setting, and measure it under load",
        "TTFT, TPOT and throughput",
        "An engine's kernels have other costs than ours, so the running server has the last word.",
    ),
]


def deployment_stepper() -> Explorer:
    return flowchart(DEPLOYMENT, across="gives", down="")
