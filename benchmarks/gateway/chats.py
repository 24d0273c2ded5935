"""Time to first token over multi-turn chats on two real llama.cpp replicas, by `gateway.routing`.

Each chat opens with a document of its own, and asks several questions about it. Two requests are open at any time.
The next turn is that of a chat drawn at random, so that round robin falls neither in nor out of step with the chats.
"""

import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks.bench_up import quiet_cluster
from benchmarks.figures import report
from llmgw.config import yamlfile
from tests.support.cluster import chat_model
from tests.support.places import cache_folder
from tests.support.waiting import until

CHATS, TURNS, SENTENCES, ANSWER_TOKENS, AT_ONCE = 8, 5, 20, 16, 2

_PARTS = ["pump", "fan", "breaker", "switch", "cable", "filter", "sensor", "valve"]
_FATES = ["was replaced", "ran hot", "failed twice", "was cleaned", "made a noise", "passed its test"]
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]


@dataclass
class Turn:
    first: bool
    wait: float
    prompt_tokens: int
    cached_tokens: int
    prompt_before: int = 0
    """The prompt tokens of the same chat's last turn."""


def _document(draw, title, sentences):
    lines = (
        f"On {draw.choice(_DAYS)} the {draw.choice(_PARTS)} in rack {draw.randrange(10, 99)} {draw.choice(_FATES)}."
        for _ in range(sentences)
    )
    return f"{title}. Answer from this log. {' '.join(lines)}"


def _turn(client, messages):
    began, wait, answer = time.monotonic(), None, ""
    for chunk in client.chat.completions.create(
        model="chat",
        messages=messages,
        max_tokens=ANSWER_TOKENS,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    ):
        if chunk.choices and (words := chunk.choices[0].delta.content):
            wait, answer = wait or time.monotonic() - began, answer + words
    assert answer and chunk.usage.completion_tokens == ANSWER_TOKENS, chunk
    messages.append({"role": "assistant", "content": answer})
    usage = chunk.usage
    return Turn(len(messages) == 3, wait, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens)


def _converse(client, run, chats, turns, sentences):
    """The same chats in every run, but for a title that keeps each from the cache of the one before."""
    draw, lock, results, prompts = random.Random(1), threading.Lock(), [], {}
    idle = [
        [{"role": "system", "content": _document(draw, f"{run}{number}", sentences)}]
        for number in range(chats)
    ]

    def user():
        while True:
            with lock:
                if not idle:
                    return
                messages = idle.pop(draw.randrange(len(idle)))
            asked = len(messages) // 2
            messages.append(
                {"role": "user", "content": f"What happened to the {_PARTS[asked]}, and on which day?"}
            )
            results.append(turn := _turn(client, messages))
            turn.prompt_before, prompts[messages[0]["content"]] = (
                prompts.get(messages[0]["content"], 0),
                turn.prompt_tokens,
            )
            if asked + 1 < turns:
                with lock:
                    idle.append(messages)

    with ThreadPoolExecutor(AT_ONCE) as pool:
        for each in [pool.submit(user) for _ in range(AT_ONCE)]:
            each.result()
    return results


_MEASURES = {
    "mean of all turns": lambda turns: statistics.mean(turn.wait for turn in turns),
    "mean of the turns after the first": lambda turns: statistics.mean(t.wait for t in turns if not t.first),
    "median of all turns": lambda turns: statistics.median(turn.wait for turn in turns),
}


def chats(folder, options):
    size = (3, 3, 4) if options.quick else (CHATS, TURNS, SENTENCES)
    results = {}
    with quiet_cluster(folder / "chats", cache_folder()) as cluster:
        cluster.start()
        cluster.apply(chat_model(replicas=2))
        until(lambda: len(cluster.replicas(state="serving")) == 2, "two replicas")
        client = cluster.client()
        _converse(client, 0, 2, 1, 1)
        for run, routing in enumerate(("round_robin", "prefix"), 1):
            cluster.kill("gateway")
            cluster.config.write_text(yamlfile.dump(cluster.settings | {"gateway": {"routing": routing}}))
            cluster.start_gateway()
            until(cluster.answers, "the gateway's table")
            results[routing] = turns = _converse(client, run, *size)
            for what, measure in _MEASURES.items():
                report(f"{routing}, time to first token, {what}", [measure(turns)], "s")
            cached = sum(turn.cached_tokens for turn in turns) / sum(turn.prompt_tokens for turn in turns)
            report(f"{routing}, prompt tokens found in the cache", [cached * 100], "%")
            # A chat's first turn and each new question are in no cache, so the share above cannot reach 100.
            later = [turn for turn in turns if not turn.first]
            found = sum(turn.cached_tokens >= turn.prompt_before for turn in later) / len(later)
            report(f"{routing}, later turns that found the one before in the cache", [found * 100], "%")
    for what, measure in _MEASURES.items():
        ratio = measure(results["prefix"]) / measure(results["round_robin"])
        report(f"prefix against round_robin, {what}", [ratio], "times", None if options.quick else 0.5)
