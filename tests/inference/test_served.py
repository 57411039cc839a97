import json
import math
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from threading import Barrier, Event

import numpy as np
import pytest

from reelqa import cli
from reelqa.cluster import ClusterOptions
from reelqa.decode import sample_frames
from reelqa.experiments.zero_shot import (
    ServerOptions,
    ZeroShotOptions,
    evaluate_zero_shot,
    zero_shot,
)
from reelqa.inference import chat_client, served
from reelqa.inference.chat_client import ChatClient
from reelqa.util.errors import AbortedError, ReelqaError
from reelqa.workflows.ask import ask
from tests.inference.conftest import create_choice_rows, write_table
from tests.inference.mock_server import Response, create_completion, create_error, run_mock_server

KEY = "sk-test-0123456789"
NO_DELAY = (("retry-after-ms", "1"),)
MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with run_mock_server() as mock_server:
        yield mock_server


@pytest.fixture
def client(server):
    with closing(ChatClient("vlm", ServerOptions(base_url=server.url))) as opened_client:
        yield opened_client


@pytest.fixture
def run_served(server, data, tmp_path):
    def run(concurrency=1, **changes):
        paths = {"annotations": tmp_path / "qa", "clips": (tmp_path / "clips",)}
        options = ZeroShotOptions(dataset="custom", **{"frame_count": 2, **paths, **changes})
        server_options = ServerOptions(base_url=server.url, concurrency=concurrency)
        return zero_shot("vlm", options, tmp_path / "run", server=server_options)

    return run


def count_bodies(requests):
    return Counter(json.dumps(request.body) for request in requests)


def find_adjustment(result, phrase):
    return sum(n for cause, n in result.scores["adjustments"].items() if phrase in cause)


def test_requests_start_with_the_decoded_frames(server, run_served, tmp_path):
    assert run_served().scores["accuracy"] == 1
    *frames, text = server.requests[0].parts
    expected = [sample.rgb for sample in sample_frames(tmp_path / "clips/one.mp4", count=2)]
    np.testing.assert_array_equal(frames, expected)
    assert text.startswith("What is shown?\nA. a cat\nB. a dog\nC. the door\n")


def test_each_clip_is_decoded_once(run_served, monkeypatch):
    clips = []
    read_frames = served.read_segment_frames
    monkeypatch.setattr(
        served, "read_segment_frames", lambda s, o: clips.append(s.clip) or read_frames(s, o)
    )
    run_served(concurrency=4)
    assert sorted(clips) == ["one", "three", "two"]


def test_token_counts_are_summed_beside_the_score(server, run_served):
    usage = run_served().scores["token_usage"]
    word_count = sum(len(request.text.split()) for request in server.requests)
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (word_count + 6 * 600, 12)


def test_rerun_sends_no_request(server, run_served, tmp_path):
    scores = run_served().scores
    assert run_served().scores == evaluate_zero_shot(tmp_path / "run").scores == scores
    assert len(server.requests) == 6


def test_run_stores_neither_key_nor_url(server, run_served, tmp_path):
    run_served()
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    stored = "".join(path.read_text() for path in (tmp_path / "run").iterdir())
    assert KEY not in stored
    assert "127.0.0.1" not in stored


def test_run_without_base_url_sends_nothing(server, run_served, tmp_path, monkeypatch):
    run_served()
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    write_table(tmp_path / "qa/val.csv", create_choice_rows(questions=["Another?"]))
    with pytest.raises(ReelqaError, match="--base-url"):
        evaluate_zero_shot(tmp_path / "run")
    with pytest.raises(ReelqaError, match="--base-url"):
        ask(tmp_path / "run", tmp_path / "clips/one.mp4", "What?")
    assert len(server.requests) == 6


def test_requests_run_concurrently(server, run_served, tmp_path):
    write_table(tmp_path / "qa/val.csv", create_choice_rows(["one"], [f"{n}?" for n in range(9)]))
    barrier = Barrier(4, timeout=20)

    def respond(request):
        if not request.text.startswith("0?"):
            barrier.wait()
        return "B"

    server.respond = respond
    assert run_served(concurrency=4).scores["accuracy"] == 1


def test_other_questions_wait_for_a_clips_first_reply(server, run_served):
    answered_frames = set()
    early_requests = []

    def respond(request):
        frame = request.images[0].tobytes()
        if request.text.startswith("What"):
            time.sleep(0.1)
            answered_frames.add(frame)
        elif frame not in answered_frames:
            early_requests.append(request)
        return "B"

    server.respond = respond
    run_served(concurrency=8)
    assert not early_requests


def test_retry_waits_for_retry_after(server, client):
    times = []

    def respond(request):
        times.append(time.monotonic())
        return "B" if len(times) > 1 else create_error(429, "slow", (("retry-after", "1"),))

    server.respond = respond
    assert client.request_reply(MESSAGES, 1).text == "B"
    assert times[1] - times[0] >= 1


def test_request_that_timed_out_is_not_repeated(server, monkeypatch):
    monkeypatch.setattr(chat_client, "_TIMEOUT_SECONDS", 0.3)
    server.respond = lambda request: time.sleep(0.6) or "B"
    server.handle_error = lambda *arguments: None
    with (
        closing(ChatClient("vlm", ServerOptions(base_url=server.url))) as client,
        pytest.raises(ReelqaError, match=r"0\.3 s"),
    ):
        client.request_reply(MESSAGES, 1)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("response", "named"),
    [
        (create_error(401, f"Incorrect key {KEY}"), "OPENAI_API_KEY"),
        (create_error(404, "not found"), "no model 'vlm'"),
        (Response(307, {}, (("location", "/moved"),)), "/moved"),
        (Response(200, b"<html>Sign in</html>"), "no chat completion"),
        (Response(200, {"choices": []}), "no chat completion"),
    ],
)
def test_misconfiguration_is_named_at_the_first_request(server, run_served, response, named):
    server.respond = lambda request: response
    with pytest.raises(ReelqaError, match=named) as raised:
        run_served(concurrency=8)
    assert KEY not in str(raised.value)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("max_image_count", "named"), [(-1, "model's name"), (0, "only text"), (1, "--frame-count")]
)
def test_refused_first_request_is_diagnosed(server, run_served, max_image_count, named):
    refusal = create_error(400, "bad request")
    server.respond = lambda request: refusal if len(request.images) > max_image_count else "B"
    with pytest.raises(ReelqaError, match=named):
        run_served(concurrency=8)


def test_server_that_drops_frames_leaves_no_reply(server, run_served):
    server.respond = lambda request: create_completion(request, "A", image_token_count=0)
    with pytest.raises(ReelqaError, match="only text"):
        run_served()
    server.respond = lambda request: create_completion(request, "B", image_token_count=10)
    assert run_served().scores["accuracy"] == 1


def test_truncated_replies_are_counted(server, run_served):
    def respond(request):
        reason = "length" if request.text.startswith("What") else "stop"
        return create_completion(request, "B. a", finish_reason=reason)

    server.respond = respond
    run_served()
    assert find_adjustment(run_served(), "token limit") == 3


def test_run_of_only_reasoning_is_refused(server, run_served):
    message = {"content": None, "reasoning_content": "Let me see"}
    server.respond = lambda request: create_completion(request, "", message=message)
    with pytest.raises(ReelqaError, match="--max-new-tokens"):
        run_served()


@pytest.mark.parametrize("status", [500, 503])
def test_outage_stops_a_run_that_then_resumes(server, run_served, monkeypatch, status):
    monkeypatch.setattr(chat_client, "_MAX_RETRY_COUNT", 2)
    answered = []

    def respond(request):
        if len(answered) == 4:
            return create_error(status, "down", NO_DELAY)
        answered.append(request)
        return "B"

    server.respond = respond
    with pytest.raises(AbortedError, match=str(status)):
        run_served(rotate=True)
    server.respond = lambda request: answered.append(request) or "B"
    assert run_served(rotate=True).scores["questions"] == 6
    assert list(count_bodies(answered).values()) == [1] * 18


@pytest.mark.parametrize("status", [400, 500])
def test_one_refused_question_does_not_stop_the_others(server, run_served, monkeypatch, status):
    monkeypatch.setattr(chat_client, "_MAX_RETRY_COUNT", 1)
    refusal = create_error(status, "filtered", NO_DELAY)
    server.respond = lambda request: refusal if request.text.startswith("Who") else "B"
    with pytest.raises(AbortedError, match="3 of 6"):
        run_served()
    assert run_served(skip_missing=True).scores["skipped"] == 3


def test_killed_run_repeats_only_the_request_in_flight(server, data, tmp_path):
    is_blocked, is_killed = Event(), Event()

    def respond(request):
        if len(server.requests) == 4:
            is_blocked.set()
            is_killed.wait(60)
        return "B"

    server.respond = respond
    server.handle_error = lambda *arguments: None  # the killed client's connection is broken
    arguments = f"zero-shot vlm --dataset custom --frame-count 1 --base-url {server.url}".split()
    arguments += ["--annotations", str(tmp_path / "qa"), "--clips", str(tmp_path / "clips")]
    arguments += ["--out", str(tmp_path / "run"), "--concurrency", "1"]
    with subprocess.Popen([sys.executable, "-m", "reelqa", *arguments]) as process:
        assert is_blocked.wait(300)
        process.send_signal(signal.SIGKILL)
    is_killed.set()
    assert cli.main(arguments) == 0
    assert sorted(count_bodies(server.requests).values()) == [1, 1, 1, 1, 1, 2]


def test_letters_are_scored_from_log_probabilities(server, run_served):
    probabilities = {"A": 0.3, "B": 0.25, " B": 0.25, "The": 0.2}
    top = [{"token": token, "logprob": math.log(p)} for token, p in probabilities.items()]
    logprobs = {"content": [{"token": "A", "top_logprobs": top}]}
    server.respond = lambda request: create_completion(request, "A", logprobs=logprobs)
    result = run_served(scoring="letters")
    assert result.columns["prediction"] == [1] * 6
    assert result.columns["confidence"] == pytest.approx([0.5 / 0.8] * 6)


def test_letters_need_log_probabilities(run_served):
    with pytest.raises(ReelqaError, match="--scoring reply"):
        run_served(scoring="letters")


def test_reasoning_model_gets_the_parameters_that_it_accepts(server, client):
    refusal = create_error(400, "no", param="max_tokens", code="unsupported_parameter")
    server.respond = lambda request: refusal if "max_tokens" in request.body else "B"
    assert client.request_reply(MESSAGES, 500).text == "B"
    assert server.requests[-1].body["max_completion_tokens"] == 500


def test_speech_that_does_not_fit_is_thinned_to_cues_near_frames(server, run_served, tmp_path):
    write_table(tmp_path / "qa/val.csv", create_choice_rows(["one"], ["What?"]))
    (frame_time,) = [s.time_seconds for s in sample_frames(tmp_path / "clips/one.mp4", count=1)]
    starts = [frame_time + offset for offset in (-0.4, -0.3, -0.02, 0.06, 0.2, 0.3, 0.4, 0.5)]
    cues = [f"00:00:{t:06.3f} --> 00:00:{t + 0.05:06.3f}\ncue{n}\n\n" for n, t in enumerate(starts)]
    (tmp_path / "qa/subtitles").mkdir()
    (tmp_path / "qa/subtitles/one.srt").write_text("".join(cues))
    overflow = create_error(400, "This model's maximum context length is 4096 tokens")
    server.respond = lambda request: overflow if request.text.count("cue") > 3 else "B"
    assert find_adjustment(run_served(frame_count=1), "thinned") == 1
    assert ":\ncue2\ncue3\n\nWhat?" in server.requests[-1].text


def test_ask_prints_the_served_answer(server, data, tmp_path, capsys):
    arguments = ["ask", "vlm", str(tmp_path / "clips/one.mp4"), "Who?", "--choices", "me", "you"]
    assert cli.main([*arguments, "--base-url", server.url, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["answer"] == "you"
    assert len(server.requests[0].images) == 8


def test_ask_sends_a_files_questions_concurrently(server, data, tmp_path, capsys):
    (tmp_path / "questions.txt").write_text("0?\n1?\n2?\n3?\n")
    barrier = Barrier(3, timeout=20)

    def respond(request):
        if request.text != "0?":
            barrier.wait()
        return request.text

    server.respond = respond
    arguments = ["ask", "vlm", str(tmp_path / "clips/one.mp4"), "--base-url", server.url]
    assert cli.main([*arguments, "--questions", str(tmp_path / "questions.txt"), "--json"]) == 0
    answers = [json.loads(line)["answer"] for line in capsys.readouterr().out.splitlines()]
    assert answers == ["0?", "1?", "2?", "3?"]


def test_ask_uses_a_served_runs_options(server, run_served, tmp_path):
    run_served()
    options = ServerOptions(base_url=server.url)
    assert ask(tmp_path / "run", tmp_path / "clips/one.mp4", "Who?", server=options).answer == "B"
    assert len(server.requests[-1].images) == 2


@pytest.mark.parametrize(
    "values",
    [
        {"base_url": "localhost:8000"},
        {"base_url": ""},
        {"base_url": "http://localhost:port/v1"},
        {"base_url": f"http://user:{KEY}@localhost/v1"},
        {"base_url": "http://localhost/v1", "concurrency": 0},
        {"concurrency": 4},
    ],
)
def test_invalid_server_options_are_refused(values):
    with pytest.raises(ReelqaError) as raised:
        ServerOptions(**values)
    assert KEY not in str(raised.value)


def test_options_of_a_local_model_are_refused(server, run_served, data, tmp_path):
    with pytest.raises(ReelqaError, match="--precision"):
        run_served(precision="bfloat16")
    options = ZeroShotOptions(dataset="custom", annotations=tmp_path / "qa", blind=True)
    server_options = ServerOptions(base_url=server.url)
    with pytest.raises(ReelqaError, match="--concurrency"):
        zero_shot("vlm", options, tmp_path / "b", "val", ClusterOptions(workers=2), server_options)
