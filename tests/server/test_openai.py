"""The real `openai` client."""

import json

import pytest

from rollout import SamplingParams
from tests.server.serving import ABC
from tests.tiny import random_ids, trace

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # So the client marks completions.

CHAT = [{"role": "user", "content": "Hi"}]
IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def client(http):
    with openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_models(client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="'tiny', not 'other'"):
        client.completions.create(model="other", prompt="Hi")


@pytest.mark.parametrize("prompt", ["Hi", ["Hi", "there"], random_ids(5), [[1, 2], [3]]])
def test_completions_whole_and_streamed(client, served, prompt):
    settings = {"n": 2, "seed": 4, "temperature": 0.8, "max_tokens": 9}
    wanted = served.generate(prompt, SamplingParams(**settings, top_k=50, top_logprobs=2))
    call = {"model": "tiny", "prompt": prompt, "extra_body": IDS | {"top_k": 50}, **settings}
    whole = client.completions.create(**call, logprobs=2)
    assert [(c.token_ids, c.logprobs.token_logprobs) for c in whole.choices] == trace(wanted)
    assert whole.system_fingerprint == served.fingerprint
    for choice, rollout in zip(whole.choices, wanted, strict=True):
        assert (choice.text, choice.finish_reason) == (rollout.text, rollout.finish_reason)
        assert (choice.prompt_token_ids, choice.seed) == (rollout.prompt_ids, 4)
        likeliest = [max(top.values()) for top in choice.logprobs.top_logprobs]
        assert likeliest == rollout.top_logprobs[:, 0].tolist()

    *chunks, last = client.completions.create(
        **call, logprobs=0, stream=True, stream_options={"include_usage": True}
    )
    for index, rollout in enumerate(wanted):
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert parts[0].prompt_token_ids == rollout.prompt_ids
        assert "".join(part.text for part in parts) == rollout.text
        assert [token for part in parts for token in part.token_ids] == rollout.token_ids
        assert [each for part in parts for each in part.logprobs.token_logprobs] == rollout.logprobs
        assert [part.finish_reason for part in parts if part.finish_reason] == [
            rollout.finish_reason
        ]
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens == sum(len(each.prompt_ids) for each in wanted[::2])
    assert last.usage.completion_tokens == sum(len(each.token_ids) for each in wanted)


def test_chat_whole_streamed_and_from_ids(client, served):
    (wanted,) = served.generate(CHAT, SamplingParams(seed=1, max_tokens=20, top_logprobs=3))
    call = {"model": "tiny", "seed": 1, "max_completion_tokens": 20, "logprobs": True}
    parts = [{"role": "user", "content": [{"type": "text", "text": each} for each in "Hi"]}]
    whole = client.chat.completions.create(**call, messages=parts, top_logprobs=3, extra_body=IDS)
    tops = [[top.logprob for top in e.top_logprobs] for e in whole.choices[0].logprobs.content]
    assert tops == wanted.top_logprobs.tolist()
    assert (whole.prompt_token_ids, whole.choices[0].token_ids) == (
        wanted.prompt_ids,
        wanted.token_ids,
    )
    with client.chat.completions.stream(**call, messages=CHAT) as stream:
        streamed = stream.until_done().current_completion_snapshot
    from_ids = client.chat.completions.create(
        **call, messages=[], extra_body={"input_ids": wanted.prompt_ids}
    )
    for (choice,) in (whole.choices, streamed.choices, from_ids.choices):
        assert (choice.message.role, choice.message.content) == ("assistant", wanted.text)
        assert [entry.logprob for entry in choice.logprobs.content] == wanted.logprobs


@pytest.mark.parametrize(("stop", "text"), [("bc", "a"), ("abc", ""), (["bx", "x"], "abc")])
def test_no_part_of_a_stop_string_is_shown(client, stop, text):
    call = {"model": "tiny", "prompt": "Hi", "stop": stop, "extra_body": ABC}
    (choice,) = client.completions.create(**call).choices
    assert (choice.text, choice.finish_reason) == (text, "stop")
    chunks = client.completions.create(**call, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text


def test_a_response_format_binds_the_output(client):
    schema = {"name": "answer", "strict": True, "schema": {"enum": [{"a": 1}, {"a": 2}]}}
    reply = client.chat.completions.create(
        model="tiny", messages=CHAT, response_format={"type": "json_schema", "json_schema": schema}
    )
    assert json.loads(reply.choices[0].message.content) in schema["schema"]["enum"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"top_logprobs": 2, "logprobs": True, "stream": True}, "top_logprobs"),
        ({"temperature": -1, "stream": True}, "temperature"),
        ({"n": 5000}, "5000 samples"),
        ({"messages": []}, "messages"),
    ],
)
def test_a_refusal_names_the_field(client, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.chat.completions.create(**{"model": "tiny", "messages": CHAT} | fields)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_puts_the_scored_prompt_first(client, served, max_tokens):
    call = {"model": "tiny", "prompt": ["Hi", "there"], "seed": 0, "temperature": 0.5, "n": 2}
    reply = client.completions.create(**call, max_tokens=max_tokens, echo=True, logprobs=1)
    drawn = served.generate(
        call["prompt"], SamplingParams(seed=0, temperature=0.5, n=2, max_tokens=2)
    )
    for choice, rollout in zip(reply.choices, drawn, strict=True):
        ids, prompt = rollout.prompt_ids, call["prompt"][rollout.prompt_index]
        (score,) = served.logprob([ids[:1]], [ids[1:]], top_logprobs=1)
        logprobs = choice.logprobs
        assert logprobs.token_logprobs == [None, *score.logprobs, *rollout.logprobs[:max_tokens]]
        assert logprobs.tokens[: len(ids)] == ["<s>", *prompt]
        first, *tops = logprobs.top_logprobs[: len(ids)]
        assert (first, [[*each.values()] for each in tops]) == (None, score.top_logprobs.tolist())
        assert choice.text == prompt + (rollout.text if max_tokens else "")


def test_fields_that_ask_for_nothing_change_nothing(client):
    call = {"model": "tiny", "seed": 1, "max_tokens": 5}
    history = [*CHAT, {"role": "assistant", "content": "a"}, *CHAT]
    plain = client.chat.completions.create(**call, messages=history)
    history[1] |= {"annotations": [], "refusal": None}
    router = {"no_stop_trim": False, "skip_special_tokens": True, "separate_reasoning": True}
    laden = client.chat.completions.create(
        **call,
        messages=history,
        store=False,
        metadata={"run": "a"},
        parallel_tool_calls=True,
        tools=[],
        tool_choice="auto",
        extra_body=router | {"continue_final_message": False, "cache_salt": "v1", "priority": 3},
    )
    assert laden.choices == plain.choices
