"""The peers' environment, their settings, and a process for each loaded model."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from specdec_lab.tools.bench.metrics import Answer
from specdec_lab.tools.profiles import LARGEST, SMALLEST

OPENVINO = "OpenVINO"
ONNX_RUNTIME = "ONNX Runtime"
VERSIONS = {"openvino-genai": "2026.4.1.0", "onnxruntime-genai": "0.18.0"}
FOR_EXPORTING = [
    "torch==2.13.0",
    "optimum-intel[openvino]==2.4.0",
    "nncf==3.4.0",
    "onnx",
    "onnx_ir",
]


@dataclass(frozen=True)
class Build:
    """What a peer loads."""

    program: str
    weights: str
    options: dict[str, Any] = field(default_factory=dict)
    drafter: str = "draft"  # or "lookup", or "none"

    def __str__(self) -> str:
        return ", ".join([self.program, self.weights, *_spelt(self.options), self.drafter])


@dataclass(frozen=True)
class Setting:
    build: Build
    drafting: dict[str, Any] = field(default_factory=dict)  # given with each request

    def __str__(self) -> str:
        return ", ".join([str(self.build), *_spelt(self.drafting)])

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Setting":
        return cls(Build(**record["build"]), record["drafting"])


def _spelt(options: dict[str, Any]) -> list[str]:
    return [f"{name}={value}" for name, value in options.items()]


def install(folder: Path) -> None:
    """The peers get an environment of their own, since they pin another transformers."""
    done = folder / "installed"
    if done.exists():
        return
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    programs = folder / "venv" / "bin"
    peers = [f"{name}=={version}" for name, version in VERSIONS.items()]
    subprocess.run([programs / "pip", "install", *peers, *FOR_EXPORTING], check=True)
    subprocess.run([programs / "pip", "uninstall", "-y", "torchvision"], check=True)
    subprocess.run([programs / "opt_in_out", "--opt_out"], check=True)  # of OpenVINO's telemetry
    done.touch()


class Worker:
    def __init__(self, process: subprocess.Popen, log: Path) -> None:
        self._process = process
        self._log = log
        self._reply()  # once it has loaded

    def ask(self, method: str, *arguments: Any) -> Any:
        print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        return self._reply()

    def answer(self, setting: Setting, ids: list[int], count: int) -> dict[str, Answer]:
        """With its first argument given, a `Contender`. The peers do not count their passes."""
        reply = self.ask("generate", ids, count, setting.drafting)
        return {str(setting): Answer(**reply, target_passes=0)}

    def _reply(self) -> Any:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise RuntimeError(f"A peer stopped. {self._log} says why.")


@contextmanager
def running(build: Build, folder: Path) -> Iterator[Worker]:
    """Its weights are exported into `folder` the first time."""
    argument = json.dumps({"target": LARGEST, "draft": SMALLEST, **asdict(build)})
    command = [f"{folder}/venv/bin/python", str(Path(__file__).with_name("worker.py")), argument]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    log = folder / "peers.log"
    pipe = subprocess.PIPE
    with (
        log.open("ab") as errors,
        subprocess.Popen(
            command, cwd=folder, env=environment, stdin=pipe, stdout=pipe, stderr=errors, text=True
        ) as process,
    ):
        try:
            yield Worker(process, log)
        finally:
            process.kill()
