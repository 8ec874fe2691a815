"""`bench --server`, against stand-ins on loopback. A prompt's text tells them how to behave."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import specdec_lab as sl
from specdec_lab import __main__ as cli
from specdec_lab.course.practice import practice_server
from specdec_lab.course.toys import toy_pair
from specdec_lab.tools.bench import serving
from specdec_lab.tools.bench.server import Reply, Server
from specdec_lab.tools.bench.serving import ServerResults

WORDS = {"choices": [{"delta": {"content": "several tokens"}}]}
END = {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": {"completion_tokens": 7}}
STREAMS = {
    "cut": [WORDS],
    "oops": [WORDS, {"error": {"message": "out of \x1b[2Jmemory"}}],
    "uncounted": [WORDS, {"choices": [{"finish_reason": "stop"}]}],
    "abort": [WORDS, END | {"choices": [{"finish_reason": "abort"}]}],
    "per request": [
        WORDS,
        END,
        {
            "metrics": {
                "speculative_decoding": {"num_accepted_draft_tokens": 2, "num_draft_tokens": 8}
            }
        },
    ],
    "llama": [WORDS, END | {"timings": {"draft_n": 8, "draft_n_accepted": 6}}],
    "sglang": [
        WORDS,
        END,
        {
            "sglext": {
                "spec_tokens_details": {"spec_num_correct_drafts": 6, "spec_num_proposed_drafts": 8}
            }
        },
    ],
}
DONE = "data: [DONE]\n\n"
FAILED_STREAMS = {
    "error field": f'error: {{"message": "no slot"}}\n\n{DONE}',
    "error after words": f'data: {json.dumps(WORDS)}\n\nerror: {{"message": "no slot"}}\n\n{DONE}',
    "error event": f"data: {json.dumps(WORDS)}\n\nevent: error\ndata: no slot\n\n{DONE}",
    "bare error": f'data: {json.dumps(WORDS)}\n\n{{"error": "no slot"}}\n\n{DONE}',
    "error in a choice": 'data: {"choices": [{"text": "a", "error": "no slot"}]}\n\n' + DONE,
    "carriage returns": f"data: {json.dumps(WORDS)}\r\rerror: no slot\r\r{DONE}",
    "timed out": 'data: {"choices": [{"text": "a", "finish_reason": "timeout"}]}\n\n',
    "only a count": f"data: {json.dumps(END)}\n\n",
    "only the end": DONE,
    "only a role": 'data: {"choices": [{"delta": {"role": "user"}, "finish_reason": "stop"}]}\n\n',
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            counts = [
                ("accepted", 100 + 3 * len(stand_in.asked)),
                ("draft", 4 * len(stand_in.asked)),
            ]
            lines = [
                f'vllm:spec_decode_num_{kind}_tokens_total{{engine="0"}} {count}.0'
                for kind, count in counts
            ]
            metrics = "\n".join(lines) if stand_in.vllm else ""
            self.reply(
                stand_in.status,
                json.dumps({"data": stand_in.models}) if "v1" in self.path else metrics,
            )

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            stand_in.asked.append(body | {"route": self.path})
            text = body.get("prompt") or body["messages"][-1]["content"]
            if stand_in.strict and "min_p" in body:
                return self.reply(400, "Unrecognized request argument")
            if text == "meet":
                stand_in.barrier.wait()
            if text == "refuse":
                return self.reply(500, f"no, {self.headers['Authorization']}")
            if text == "move":
                return self.reply(302, "")
            if text in ("whole", "html"):
                whole = {"choices": [{"message": {"content": "hello"}, "finish_reason": "stop"}]}
                return self.reply(200, json.dumps(whole, indent=1) if text == "whole" else "<html>")
            if text in FAILED_STREAMS:
                return self.reply(200, FAILED_STREAMS[text])
            events = STREAMS.get(text, [WORDS, END])
            self.reply(200, "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events))
            with suppress(OSError):
                while text == "trickle":
                    self.wfile.write(b":")
                    time.sleep(0.02)
            return None

        def reply(self, status, text):
            self.send_response(status)
            self.send_header("Location", "/v1/models")
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    def bench(prompts, *options):
        Path("p.txt").write_text("\n".join(prompts), encoding="utf-8")
        files = ["--prompts", "p.txt", "--out", "r.json"]
        status = cli.main(["bench", "--server", f"a={stand_in.url}/v1/", *files, *options])
        saved = Path("r.json").exists() and json.loads(Path("r.json").read_text(encoding="utf-8"))
        return status, saved and saved["servers"]["a"]

    monkeypatch.chdir(tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as stand_in:
        stand_in.url = f"http://127.0.0.1:{stand_in.server_port}"
        stand_in.asked = []
        stand_in.models = [{"id": "m"}]
        stand_in.vllm = False
        stand_in.strict = False
        stand_in.status = 200
        stand_in.barrier = threading.Barrier(3, timeout=20)
        stand_in.bench = bench
        threading.Thread(target=stand_in.serve_forever, args=[0.01], daemon=True).start()
        yield stand_in
        stand_in.shutdown()


def test_requests_overlap_and_carry_the_settings(server):
    status, saved = server.bench(["meet"] * 6, "--concurrency", "3", "--temperature", "0.5")
    assert (status, saved["requests"], saved["failed"]) == (0, 6, 0)
    assert saved["tokens_per_second"] == pytest.approx(6 * 7 / saved["seconds"])
    assert saved["accepted_of_proposed"] is None
    asked = server.asked[-1]
    assert (asked["route"], asked["model"], asked["temperature"]) == (
        "/v1/chat/completions",
        "m",
        0.5,
    )


def test_no_sampling_setting_is_left_to_the_server(server):
    server.models = [{"id": "m", "owned_by": "llamacpp"}]
    server.bench(["fine"], "--chat-template-kwargs", '{"enable_thinking": false}')
    off = {"temperature": 0, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    off |= {"frequency_penalty": 0, "presence_penalty": 0, "repeat_penalty": 1}
    asked = server.asked[-1]
    assert {name: asked[name] for name in off} == off
    assert asked["samplers"].index("temperature") < asked["samplers"].index("top_p")
    assert asked["chat_template_kwargs"] == {"enable_thinking": False}


def test_a_strict_server_is_spared_only_the_settings_that_are_off(server, capsys):
    server.strict = True
    status, saved = server.bench(["fine"], "--top-k", "5")
    assert (status, saved["failed"], server.asked[-1]["top_k"]) == (0, 0, 5)
    assert "refuses min_p, repetition_penalty" in capsys.readouterr().out


def test_an_aborted_request_fails_and_vllms_own_counts_are_preferred(server):
    server.vllm = True  # its counters say 3 of 4
    _, saved = server.bench(["abort", "per request"])
    assert (saved["failed"], saved["accepted_of_proposed"]) == (1, 2 / 8)
    assert "abort" in saved["replies"][0]["error"]


def test_each_failure_is_reported_and_loses_nothing(server, monkeypatch, capsys):
    monkeypatch.setenv("SPECDEC_API_KEY", "sesame")
    prompts = ["fine", "refuse", "trickle", "cut", "oops", "html", "move", "whole"]
    status, saved = server.bench(prompts, "--timeout", "1.5", "--concurrency", "2")
    errors = [reply["error"] for reply in saved["replies"]]
    printed = capsys.readouterr().out
    causes = [
        "HTTP 500: no, Bearer [key]",
        "timed out",
        "broke off",
        "memory",
        "<html>",
        "HTTP 302",
    ]
    assert all(cause in error for cause, error in zip(causes, errors[1:-1], strict=True))
    assert (status, errors[0], errors[-1], saved["failed"]) == (0, None, None, 6)
    assert "prompt 3 failed: timed out" in printed and "2 of 8" in printed
    assert "sesame" not in printed + json.dumps(saved) and "\x1b" not in printed


@pytest.mark.parametrize("engine", ["llama", "sglang", "vllm"])
def test_acceptance_as_each_engine_reports_it(server, engine):
    server.vllm = engine == "vllm"
    server.models = [{"id": "m", "owned_by": engine}]
    assert server.bench([engine] * 2)[1]["accepted_of_proposed"] == 0.75
    assert ("return_spec_tokens_details" in server.asked[-1]) == (engine == "sglang")


def test_events_are_not_taken_for_tokens(server):
    _, saved = server.bench(["uncounted"], "--completions")
    assert saved["tokens_per_second"] is None and saved["latency"]["median"] > 0
    assert server.asked[-1]["route"] == "/v1/completions"


def test_the_median_and_the_p95_leave_failures_out():
    replies = {n: Reply(seconds=n) for n in range(1, 41)} | {0: Reply(999, error="late")}
    assert ServerResults("m", 1, replies).figures()["latency"] == {"median": 20.5, "p95": 38}


def test_an_interrupt_keeps_what_finished_and_the_file_is_never_replaced(server, monkeypatch):
    def interrupted(*arguments):
        yield next(real(*arguments))
        raise KeyboardInterrupt

    real = serving.put_under_load
    monkeypatch.setattr(serving, "put_under_load", interrupted)
    status, saved = server.bench(["fine"] * 3)
    assert (status, saved["requests"]) == (130, 1)
    assert server.bench(["fine"]) == (1, saved)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"status": 401}, [], "wants a key"),
        ({"models": [{"id": "x"}, {"id": "y"}]}, [], "Give --model"),
        ({"url": "http://me:secret@127.0.0.1"}, [], "not a server's address"),
        ({}, ["--concurrency", "2"], "cannot keep 2 clients busy"),
        ({}, ["--methods", "auto"], "--methods means nothing to a server"),
        ({}, ["--timeout", "0"], "--timeout must be above 0"),
        ({}, [], "Every request to a failed"),
    ],
    ids=str,
)
def test_errors_are_one_line(server, change, options, message, capsys):
    vars(server).update(change)
    assert server.bench(["refuse"], *options)[0] == 1
    error = capsys.readouterr().err
    assert message in error and "secret" not in error


def test_a_server_that_is_down_and_a_flag_that_needs_one(server, capsys):
    server.shutdown()
    server.server_close()
    assert server.bench(["fine"]) == (1, False)
    assert "No server answered" in capsys.readouterr().err
    assert cli.main(["bench", "--concurrency", "2"]) == 1
    assert "--concurrency needs --server" in capsys.readouterr().err


def test_two_practice_servers_side_by_side(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    target = sl.load(model_folder)
    with practice_server(target) as off, practice_server(target, sl.ModelDrafter(target)) as on:
        options = ["--completions", "--limit", "3", "--max-new-tokens", "9", "--concurrency", "2"]
        assert cli.main(["bench", "--server", f"off={off}", f"on={on}", *options]) == 0
    (path,) = tmp_path.glob("bench-results/server-*.json")
    saved = json.loads(path.read_text())["servers"]
    assert [figures["accepted_of_proposed"] for figures in saved.values()] == [None, 1]
    assert [reply["tokens"] for reply in saved["on"]["replies"]] == [9, 9, 9]
    assert "speed-up" in capsys.readouterr().out


def test_the_practice_server_batches_and_each_client_gets_its_own_answer(monkeypatch):
    target, _ = toy_pair()
    lengths = {"the": 900, "a dog": 700, "cat": 800}
    batch_sizes = set()
    forward_batch = target.forward_batch

    def slow_pass(requests):
        batch_sizes.add(len(requests))
        if 2 not in batch_sizes:
            time.sleep(0.02)  # so that the others arrive while the first is running
        return forward_batch(requests)

    monkeypatch.setattr(target, "forward_batch", slow_pass)
    with practice_server(target, batch_size=2) as address, ThreadPoolExecutor(3) as clients:
        server = Server(address, model=None, timeout=60, chat=False)
        replies = list(
            clients.map(lambda text: server.ask(text, {"max_tokens": lengths[text]}), lengths)
        )
        assert server.ask("zebra", {}).error
    assert [reply.tokens for reply in replies] == list(lengths.values())
    assert max(batch_sizes) == 2


def test_a_failed_or_empty_stream_is_a_failure(server):
    _, saved = server.bench([*FAILED_STREAMS, "fine"])
    *failed, fine = [reply["error"] for reply in saved["replies"]]
    assert all("no slot" in error for error in failed[:6]) and "timeout" in failed[6]
    assert failed[7:] == ["the reply was empty"] * 3 and fine is None
