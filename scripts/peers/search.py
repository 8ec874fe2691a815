"""Find each peer's fastest setting: first how it holds the model, and then how it drafts."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean

from scripts.peers.programs import ONNX_RUNTIME, OPENVINO, Build, Setting, running
from specdec_lab.tools.bench.benchmark import interleave
from specdec_lab.tools.bench.metrics import Answer

NEW_TOKENS = 128  # in the race
TRIAL_TOKENS = 40
# OpenVINO rounds activations to int8 only when it computes in float32.
IN_BYTES = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "128"}
BUILDS = {
    "bfloat16": {
        OPENVINO: [
            Build(OPENVINO, "fp16"),
            Build(OPENVINO, "fp16", {"KV_CACHE_PRECISION": "bf16"}),
        ],
        ONNX_RUNTIME: [Build(ONNX_RUNTIME, "fp32")],  # it has no 16-bit product on x86
    },
    "int8": {
        OPENVINO: [
            Build(OPENVINO, weights, options)
            for weights in ("int8_sym", "int8_asym")
            for options in ({}, IN_BYTES)
        ],
        ONNX_RUNTIME: [Build(ONNX_RUNTIME, "int8-128")],
    },
    "int4": {
        OPENVINO: [
            Build(OPENVINO, weights, options)
            for weights in ("int4_sym-128", "int4_asym-128")
            for options in ({}, IN_BYTES)
        ],
        ONNX_RUNTIME: [Build(ONNX_RUNTIME, "int4-128")],
    },
}
DRAFTING: dict[str, dict[str, list[dict]]] = {  # the first is used while the builds are compared
    OPENVINO: {
        "draft": [
            *({"num_assistant_tokens": k} for k in (3, 1, 2, 5)),
            {"assistant_confidence_threshold": 0.5, "num_assistant_tokens": 0},
        ],
        "lookup": [{"num_assistant_tokens": 4, "max_ngram_size": 3}],
        "none": [{}],
    },
    ONNX_RUNTIME: {
        "draft": [{"max_draft_tokens": 3}],
        "lookup": [{}, {"max_draft_tokens": 4, "ngram_size": 3}],  # the first is plain decoding
    },
}
Prompts = list[tuple[str, list[int]]]


def search(builds: Sequence[Build], prompts: Prompts, folder: Path) -> Setting:
    """`builds` are of one program."""
    drafting = DRAFTING[builds[0].program]
    best = builds[0]
    if len(builds) > 1:
        settings = [Setting(build, drafting["draft"][0]) for build in builds]
        best = fastest(settings, prompts, folder).build
    settings = [
        Setting(replace(best, drafter=drafter), each)
        for drafter, choices in drafting.items()
        for each in choices
    ]
    return fastest(settings, prompts, folder)


def fastest(settings: Sequence[Setting], prompts: Prompts, folder: Path) -> Setting:
    seconds = trial(settings, prompts, folder)
    return min(settings, key=lambda each: seconds[str(each)])


def trial(settings: Sequence[Setting], prompts: Prompts, folder: Path) -> dict[str, float]:
    """The seconds for a request with each setting. They take turns."""
    builds = {str(setting.build): setting.build for setting in settings}
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(running(each, folder)) for name, each in builds.items()
        }
        contenders = [partial(workers[str(each.build)].answer, each) for each in settings]
        rows = list(interleave(contenders, prompts, TRIAL_TOKENS))
    seconds = {
        str(each): whole_request_seconds([answers[str(each)] for _, answers in rows])
        for each in settings
    }
    for name, value in seconds.items():
        print(f"{value:5.1f} s a request: {name}", flush=True)
    return seconds


def whole_request_seconds(answers: Sequence[Answer]) -> float:
    """For an answer as long as those in the race, so that prefill has the same weight."""
    decode_seconds = sum(answer.seconds - answer.prefill_seconds for answer in answers)
    token_seconds = decode_seconds / sum(len(answer.tokens) - 1 for answer in answers)
    return mean(answer.prefill_seconds for answer in answers) + (NEW_TOKENS - 1) * token_seconds
