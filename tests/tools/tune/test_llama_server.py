"""Opt-in: the exported configuration, in a real llama-server on loopback.

SPECDEC_LLAMA_SERVER is the program. SPECDEC_GGUF is a folder with the small profile's models as
target.gguf and draft.gguf, made by the commands that `tune` prints.
"""

import json
import os
import shlex
import socket
import subprocess
import time
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import pytest

from specdec_lab import __main__ as cli
from specdec_lab.tools.profiles import MIDDLE, SMALLEST
from tests.tools.tune.tuning import exported

PROGRAM = os.environ.get("SPECDEC_LLAMA_SERVER")
FOLDER = os.environ.get("SPECDEC_GGUF")


@pytest.mark.skipif(not (PROGRAM and FOLDER), reason="set SPECDEC_LLAMA_SERVER and SPECDEC_GGUF")
@pytest.mark.parametrize("draft", [SMALLEST, None])
def test_the_server_starts_speculates_and_is_measured(draft, tmp_path):
    script = exported("llama.cpp", MIDDLE, draft, concurrency=2)
    words = shlex.split(script.partition("# Then:")[2].replace("\\\n", ""))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = words[words.index("--port") + 1] = str(probe.getsockname()[1])
    address = f"http://127.0.0.1:{port}"
    out = tmp_path / "results.json"
    with subprocess.Popen([PROGRAM, *words[1:]], cwd=FOLDER) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, "llama-server refused the configuration"
                with suppress(OSError), build_opener(ProxyHandler({})).open(f"{address}/health"):
                    break
                time.sleep(0.2)
            options = ["--tasks", "code editing", "--limit", "4", "--max-new-tokens", "48"]
            line = ["bench", "--server", address, "--concurrency", "2", "--out", str(out)]
            assert cli.main([*line, *options]) == 0
        finally:
            server.kill()
    (saved,) = json.loads(out.read_text())["servers"].values()
    assert saved["failed"] == 0 and saved["tokens_per_second"]
    assert 0.2 < saved["accepted_of_proposed"] < 1
    for reply in saved["replies"]:  # no pass had more than K = 3 draft tokens
        assert reply["proposed"] <= 3 * (reply["tokens"] - reply["accepted"])
