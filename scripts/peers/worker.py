"""One loaded model of a peer's. This runs in the peers' environment, and imports nothing of ours.

Its argument is a `Build` in JSON. It then answers each line of its input, which names a method and
its arguments, with a line of its output.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

THREADS = int(os.environ["OMP_NUM_THREADS"])


def made(folder: Path, write: Callable[[Path], object]) -> Path:
    """`folder`, written first if it is missing. An interrupted export is never taken for whole."""
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        write(partial)
        partial.rename(folder)
    return folder


def run_module(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True)


class OpenVino:
    """`weights` is "fp16", or one of NNCF's modes and any group size, as in "int4_sym-128"."""

    def __init__(self, target: str, draft: str, weights: str, drafter: str, options: dict) -> None:
        import openvino_genai

        self.folder = self.export(target, weights)
        self.options = options = {"INFERENCE_NUM_THREADS": THREADS, **options}
        drafting: dict[str, Any] = {"prompt_lookup": True} if drafter == "lookup" else {}
        if drafter == "draft":
            folder = self.export(draft, "int8_asym" if "asym" in weights else "int8_sym")
            drafting["draft_model"] = openvino_genai.draft_model(folder, "CPU", **options)
        self.pipeline = openvino_genai.LLMPipeline(self.folder, "CPU", **options, **drafting)

    @classmethod
    def export(cls, name: str, weights: str) -> Path:
        def convert(folder: Path) -> None:
            options = ["--task", "text-generation-with-past", "--weight-format", "fp16"]
            command = "optimum.commands.optimum_cli"
            run_module(command, "export", "openvino", "-m", name, *options, folder)

        def compress(folder: Path) -> None:
            import nncf
            import openvino

            original = cls.export(name, "fp16")
            shutil.copytree(original, folder, ignore=shutil.ignore_patterns("openvino_model.*"))
            model = openvino.Core().read_model(original / "openvino_model.xml")
            mode, _, group = weights.partition("-")
            sizes = {"group_size": int(group)} if group else {}
            model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode(mode), **sizes)
            openvino.save_model(model, folder / "openvino_model.xml")

        folder = Path(f"openvino-{Path(name).name}-{weights}")
        return made(folder, convert if weights == "fp16" else compress)

    def generate(self, ids: list[int], count: int, settings: dict) -> dict[str, Any]:
        import openvino

        config = self.pipeline.get_generation_config()
        config.update_generation_config(do_sample=False, max_new_tokens=count, **settings)
        prompt = openvino.Tensor(np.array([ids], np.int64))
        began = perf_counter()
        result = self.pipeline.generate(prompt, config)
        seconds = perf_counter() - began
        prefill = result.perf_metrics.get_ttft().mean / 1000
        return {"tokens": list(result.tokens[0]), "seconds": seconds, "prefill_seconds": prefill}

    def score(self, windows: list[list[int]], path: str) -> None:
        import openvino

        model = openvino.Core().compile_model(
            self.folder / "openvino_model.xml", "CPU", self.options
        )
        logits = []
        for ids in np.array(windows)[:, None]:  # (1, tokens)
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
            inputs["beam_idx"] = np.zeros(1, np.int32)
            inputs["position_ids"] = np.arange(ids.size)[None]
            logits.append(model.create_infer_request().infer(inputs)["logits"][0])
        np.save(path, logits)


class OnnxRuntime:
    """`weights` is a precision of its model builder's and any block size, as in "int4-128"."""

    def __init__(self, target: str, draft: str, weights: str, drafter: str, options: dict) -> None:
        import onnxruntime_genai

        onnxruntime_genai.disable_telemetry_events()
        self.genai = onnxruntime_genai
        folder = self.export(target, weights)
        if drafter == "draft":
            folder = self.paired(folder, self.export(draft, "int8-32"))
        # By default it would use only half of the cores.
        decoder = {"session_options": {"intra_op_num_threads": THREADS, **options}}
        config = onnxruntime_genai.Config(str(folder))
        roles = ["decoder", "draft"] if drafter == "draft" else ["decoder"]
        config.overlay(json.dumps({"model": dict.fromkeys(roles, decoder)}))
        self.model = onnxruntime_genai.Model(config)

    @staticmethod
    def export(name: str, weights: str) -> Path:
        precision, _, block = weights.partition("-")
        options = ["-m", name, "-p", precision, "-e", "cpu", "-c", cache_folder()]
        options += [
            "--extra_options",
            "hf_token=false",
            *([f"block_size={block}"] if block else []),
        ]
        builder = "onnxruntime_genai.models.builder"
        folder = Path(f"onnx-{Path(name).name}-{weights}")
        return made(folder, lambda partial: run_module(builder, "-o", partial, *options))

    @staticmethod
    def paired(target: Path, draft: Path) -> Path:
        """One folder with both models, whose config has the draft's decoder under "draft"."""

        def write(folder: Path) -> None:
            shutil.copytree(target, folder, copy_function=os.link)
            shutil.copytree(draft, folder / "draft", copy_function=os.link)
            path = folder / "genai_config.json"
            config = json.loads(path.read_bytes())
            decoder = json.loads((draft / path.name).read_bytes())["model"]["decoder"]
            decoder["filename"] = f"draft/{decoder['filename']}"
            config["model"] |= {"type": "speculative", "draft": decoder}
            path.unlink()  # it is a link to the target's
            path.write_text(json.dumps(config), encoding="utf-8")

        return made(target.with_name(f"{target.name}-paired"), write)

    def generator(self, length: int, settings: dict) -> Any:
        parameters = self.genai.GeneratorParams(self.model)
        parameters.set_search_options(do_sample=False, max_length=length)
        if settings:
            parameters.set_speculative_options(**settings)
        return self.genai.Generator(self.model, parameters)

    def generate(self, ids: list[int], count: int, settings: dict) -> dict[str, Any]:
        generator = self.generator(len(ids) + count, settings)
        began = perf_counter()
        generator.append_tokens(ids)
        prefill = perf_counter() - began
        while not generator.is_done():
            generator.generate_next_token()
        seconds = perf_counter() - began
        tokens = generator.get_sequence(0)[len(ids) :].tolist()
        return {"tokens": tokens, "seconds": seconds, "prefill_seconds": prefill}

    def score(self, windows: list[list[int]], path: str) -> None:
        logits = []
        for ids in windows:
            generator = self.generator(len(ids) + 1, {})
            generator.append_tokens(ids)
            logits.append(generator.get_output("logits")[0])
        np.save(path, logits)


def cache_folder() -> str:
    from huggingface_hub.constants import HF_HUB_CACHE

    return HF_HUB_CACHE


def main() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the peers print as they please
    build = json.loads(sys.argv[1])
    programs = {"OpenVINO": OpenVino, "ONNX Runtime": OnnxRuntime}
    model = programs[build.pop("program")](**build)
    print(json.dumps("loaded"), file=replies)
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(model, method)(*arguments)), file=replies)


if __name__ == "__main__":
    main()
