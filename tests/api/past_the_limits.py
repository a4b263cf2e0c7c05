"""Sends an engine something past each limit, under a cap on memory and on CPU time.

It runs on a thread with a small stack, where it also compiles schemas that are just within theirs.
"""

import itertools
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rollout import Engine, RequestError, SamplingParams, limits


def chain(length, link=lambda reference: reference, last=None):
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$defs": links | {f"d{length}": last or {"type": "integer"}}, "$ref": "#/$defs/d0"}


def array_of(items):
    return {"type": "array", "items": items}


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = array_of(schema)
    return schema


def properties(count):
    return {"type": "object", "required": [str(n) for n in range(count)]}


def main(engine):
    def submit(prompt=(1,), **settings):
        return engine.submit(prompt, SamplingParams(**{"max_tokens": 2} | settings))

    for schema in (chain(250), chain(124, array_of), properties(limits.SCHEMA_PROPERTIES)):
        assert submit(json_schema=schema).result()[0].error is None
    flat = {f"d{n}": array_of({"const": n}) for n in range(500)}  # Wide, but not deep.
    submit(json_schema={"$defs": flat, "anyOf": [{"$ref": f"#/$defs/{name}"} for name in flat]})
    submit(json_schema=chain(20, array_of, array_of({"$ref": "#"})))  # A recursive one.
    submit("warm up")

    anchors = {f"d{n}": {"$anchor": f"a{n}", "$ref": f"#a{n + 1}"} for n in range(9000)}
    words, message = "hello world " * 400_000, {"role": "user", "content": ""}
    past = {
        "n has 1,000,000,000 samples": lambda: submit(n=10**9),
        "the call has": lambda: engine.generate([[1]] * 10**5, SamplingParams(n=10**4)),
        "prompts has more items": lambda: engine.generate(itertools.repeat([1])),
        "the prompt has 1,000,000,000,000 ids": lambda: engine.generate(range(10**12)),
        "seed is an integer of 16610 bits": lambda: submit(seed=10**5000),
        "4,800,000 characters.*max_model_len=2048": lambda: submit(words),
        "the completion has 4,800,000": lambda: engine.logprob("a", words),
        r"4,800,0\d\d characters.*max_model_len": lambda: submit([message | {"content": words}]),
        "14,400,000 characters, over the limit": lambda: submit(words * 3),
        "characters, over the limit": lambda: engine.submit([message], tools=[{"a": words * 2}]),
        "1,000,000 messages": lambda: submit([message] * 10**6),
        "stop_token_ids has more": lambda: submit(stop_token_ids=itertools.count()),
        "logprob_token_ids has more": lambda: submit(logprob_token_ids=range(10**12)),
        "stop has more": lambda: submit(stop=itertools.repeat("a")),
        "a string in stop has": lambda: submit(stop=words),
        "logit_bias has": lambda: submit(logit_bias=dict.fromkeys(range(10**6), 1)),
        "choices has more": lambda: submit(choices=map(str, itertools.count())),
        "choices has 1,200,000": lambda: submit(choices=[words[:600_000]] * 2),
        "regex has": lambda: submit(regex="a?" * 10**5),
        "json_schema has 4,800,013": lambda: submit(json_schema={"const": words}),
        r"10,004 levels, following each \$ref": lambda: submit(json_schema=chain(10_000)),
        r"1,005 levels": lambda: submit(json_schema=chain(500, array_of)),
        r"27,0\d\d levels": lambda: submit(json_schema={"$defs": anchors, "$ref": "#a0"}),
        "levels or more": lambda: submit(json_schema=nested(300)),
        "json_schema is not valid JSON": lambda: submit(json_schema=nested(10**4)),
        "property names": lambda: submit(json_schema=properties(10_000)),
        "characters of patterns": lambda: submit(json_schema={"pattern": "a?" * 10**5}),
        "patterns in one allOf": lambda: submit(
            json_schema={"allOf": [{"pattern": f"a{n}"} for n in range(100)]}
        ),
    }
    me = psutil.Process()
    resource.setrlimit(resource.RLIMIT_AS, (me.memory_info().vms + (200 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(me.cpu_times()[:2])) + 60,) * 2)
    for cause, call in past.items():
        with pytest.raises(RequestError, match=cause):
            call()
    assert len(submit().result()[0].token_ids) == 2
    print("all refused")


if __name__ == "__main__":
    threading.stack_size(2 << 20)
    with (
        Engine(sys.argv[1], device="cpu", kv_tokens=4096) as opened,
        ThreadPoolExecutor() as thread,
    ):
        thread.submit(main, opened).result()
