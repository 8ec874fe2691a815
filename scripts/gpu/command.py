"""Run the GPU tests and benchmarks, and write one results file.

The synthetic benchmark needs no network. If the profile's models are cached or can be downloaded,
`specdec-lab bench` then runs on them.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from scripts.gpu import costs, report, synthetic, timing
from specdec_lab import __main__ as cli
from specdec_lab.models import hardware, hub
from specdec_lab.tools.profiles import GPU_DRAFT, GPU_TARGET, choose_profile, describe_machine
from specdec_lab.utils.files import can_write, unique_name, write_atomically

VERSION = 1
ROOT = Path(__file__).resolve().parents[2]
# A peer is a transformers baseline, and its time limit includes loading and compiling.
TEST_SECONDS = 150
PEER_SECONDS = {timing.EAGER: 100, timing.COMPILED: 200, timing.SPECULATING: 100}
PEER_BYTES = 23e9  # the free GPU memory needed to benchmark transformers beside our models


class Results:
    """The results file, saved after every stage. A failed stage does not stop the next one."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self.path = path
        self.record: dict[str, Any] = {
            "format": "specdec-lab gpu",
            "version": VERSION,
            "machine": describe_machine(device),
            "errors": {},
        }

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        print(f"\n== {name}", flush=True)
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.record["errors"][name] = f"{type(error).__name__}: {error}"
        finally:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path, json.dumps(self.record, indent=1) + "\n")
        gc.collect()
        with suppress(RuntimeError):  # CUDA's errors persist, and this one is recorded above
            torch.cuda.empty_cache()  # the next stage may be another process


def run_tests(scratch: Path, time_limits: bool) -> dict[str, Any]:
    log = scratch / "tests.xml"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", "tests/device"]
    deadline = {"SPECDEC_TEST_DEADLINE": str(time.time() + TEST_SECONDS)} if time_limits else {}
    subprocess.run([*command, f"--junitxml={log}"], cwd=ROOT, env=os.environ | deadline)
    summary: dict[str, Any] = {"passed": 0, "skipped": Counter(), "failed": {}}
    for case in ElementTree.parse(log).iter("testcase"):
        if problems := case.findall("failure") + case.findall("error"):
            summary["failed"][case.get("name")] = problems[0].get("message")
        elif skips := case.findall("skipped"):
            summary["skipped"][skips[0].get("message")] += 1
        else:
            summary["passed"] += 1
    return summary


def run_synthetic(
    results: Results, scratch: Path, alpha: float, device: torch.device, time_limits: bool
) -> list[str]:
    """Returns the options that name the models to `specdec-lab bench`."""
    dtype = hardware.choose_dtype(device, torch.bfloat16, tuned=True)
    record: dict[str, Any] = {
        "alpha": alpha,
        "dtype": str(dtype),
        "timings": {},
        "shapes of": {"target": GPU_TARGET, "draft": GPU_DRAFT},
        "tokens": {"prompt": timing.PROMPT_TOKENS, "new": timing.NEW_TOKENS},
    }
    results.record["synthetic"] = record
    folders: tuple[Path, ...] = ()
    with results.stage("writing synthetic models"):
        folders = synthetic.write_pair(scratch, alpha, device, dtype)
    if not folders:
        return []
    target, draft = folders
    with results.stage("specdec-lab"):
        record |= timing.time_ours(target, draft, alpha, str(device))
    with results.stage("costs"):
        record["seconds"] = {}
        record["seconds"].update(costs.measure_all(target, draft, str(device)))
    for peer, seconds in PEER_SECONDS.items():
        with results.stage(peer):
            limit = seconds if time_limits else None
            if timings := timing.time_peer(peer, target, draft, str(device), dtype, limit):
                record["timings"] |= timings
            else:
                print(f"Not measured: it needs over {seconds} s here. Try --no-time-limits.")
    with results.stage("ratios"):
        record["ratios"] = report.ratios(record)
        print(report.describe(record))
        wrong = [name for name, result in record["timings"].items() if not result["right_text"]]
        if wrong:
            raise RuntimeError(f"wrong text from {', '.join(wrong)}")
    return ["--target", str(target), "--draft", str(draft)]


def run_bench(scratch: Path, device: torch.device, options: list[str]) -> dict[str, Any] | None:
    """Run `specdec-lab bench`. Returns its results, unless `options` send them to another file."""
    out = scratch / "bench.json"
    command = ["bench", "--device", str(device), "--methods", "draft", "tree", "auto"]
    short_of_memory = device.type == "cuda" and torch.cuda.mem_get_info()[0] < PEER_BYTES
    if short_of_memory and "--transformers" not in options:
        print("transformers is left out: its copy of the models would not fit beside ours.")
        command.append("--no-peers")
    if cli.main([*command, "--out", str(out), *options]):
        raise RuntimeError("specdec-lab bench failed, for the reason printed above")
    return json.loads(out.read_text(encoding="utf-8")) if out.exists() else None


def has_real_models(device: torch.device) -> bool:
    profile = choose_profile(device=device)
    uncached = {name for name in (profile.target, profile.draft) if not hub.cached(name)}
    return hub.downloadable(uncached) == uncached


def parse_arguments(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="python course.py gpu",
        description=__doc__,
        epilog="Other options go to specdec-lab bench.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--alpha", type=float, default=0.8, help="the synthetic drafters' acceptance rate")
    add("--random-weights", action="store_true", help="use the synthetic models alone")
    add("--no-time-limits", action="store_true", help="for a machine that compiles slowly")
    add("--results", type=Path, help="the file to write; by default, a new one in bench-results")
    args, options = parser.parse_known_args(arguments)
    args.results = args.results or Path("bench-results", unique_name("gpu", ".json"))
    if not 0 <= args.alpha <= 1:
        parser.error(f"--alpha must be from 0 to 1, but got {args.alpha}.")
    if args.results.exists() or not can_write(args.results):
        parser.error(f"{args.results} exists or cannot be written. Choose another --results.")
    return args, options


def main(arguments: list[str]) -> int:
    args, options = parse_arguments(arguments)
    if not (torch.cuda.is_available() or torch.backends.mps.is_available()):
        raise SystemExit("torch sees no CUDA or MPS device. On a CPU, run specdec-lab bench.")
    device = torch.device("cuda" if torch.cuda.is_available() else "mps")
    time_limits = not args.no_time_limits
    results = Results(args.results, device)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        with results.stage("tests"):
            tests = run_tests(scratch, time_limits)
            results.record["tests"] = tests
            if tests["failed"] or not tests["passed"]:
                raise RuntimeError(f"{len(tests['failed'])} failed, and {tests['passed']} passed")
            if unrun := tests["skipped"].get("out of time"):
                raise RuntimeError(f"{unrun} were not run in time. Use --no-time-limits.")
        synthetic_models = run_synthetic(results, scratch, args.alpha, device, time_limits)
        if options or (not args.random_weights and has_real_models(device)):
            with results.stage("specdec-lab bench"):
                models = synthetic_models if args.random_weights else []
                results.record["bench"] = run_bench(scratch, device, [*models, *options])
    for name, error in results.record["errors"].items():
        print(f"{name} failed: {error}")
    print(f"\nSaved {results.path}.")
    return 1 if results.record["errors"] else 0
