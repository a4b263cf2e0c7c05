"""Tools through the real `openai` client."""

import json

import pytest

from tests.server.calling import CALL, calling_model
from tests.server.serving import serving
from tests.tiny import open_engine

openai = pytest.importorskip("openai")

NUMBER = {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"enum": [7, 8]}}}
NUMBER |= {"required": ["a"], "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": n, "parameters": NUMBER}} for n in ("add", "sub")
]
ASKED = [{"role": "user", "content": "Add."}]


@pytest.fixture(scope="module")
def engine():
    model, tokenizer = calling_model()
    with open_engine(model, tokenizer=tokenizer) as engine:
        yield engine


def client_of(http):
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def client(engine):
    with serving(engine) as http, client_of(http) as client:
        yield client


def ask(client, messages=ASKED, **fields):
    """Returns the choice, once a stream has come to the same."""

    def summary(choice):
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
        reasoning = getattr(choice.message, "reasoning_content", None)
        return choice.finish_reason, choice.message.content, reasoning, calls

    call = {"model": "tiny", "messages": messages, "seed": 0, "max_tokens": 200, **fields}
    (choice,) = client.chat.completions.create(**call).choices
    with client.chat.completions.stream(**call) as stream:
        assert summary(stream.get_final_completion().choices[0]) == summary(choice)
    return choice, summary(choice)


def test_a_call_its_result_and_the_answer(client):
    choice, said = ask(client, tools=TOOLS)
    assert said == ("tool_calls", None, "Hm.", [("add", '{"a": 2}')])
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "3"}
    assert ask(client, [*ASKED, choice.message, result], tools=TOOLS)[1] == ("stop", "3", None, [])


def test_without_tools_only_a_flag_turns_parsing_on(client, engine):
    whole = "".join(CALL) + "</tool_call>"
    assert ask(client, tools=TOOLS, tool_choice="none")[1] == ("stop", whole, None, [])
    with serving(engine, parse_reasoning=True) as http, client_of(http) as parsing:
        assert ask(parsing)[1] == ("stop", whole.partition("</think>")[2], "Hm.", [])


@pytest.mark.parametrize("parallel", [True, False])
def test_a_malformed_call_comes_as_it_was_written(client, engine, parallel):
    ids = {"input_ids": engine.tokenizer.encode("#")}
    _, said = ask(client, [], tools=TOOLS, parallel_tool_calls=parallel, extra_body=ids)
    assert said[3] == [("", "{oops"), ("add", '{"a": 2}')][: 1 + parallel]


@pytest.mark.parametrize("name", [None, "sub"])
def test_a_forced_call_follows_its_schema(client, name):
    pytest.importorskip("llguidance")
    choice = {"type": "function", "function": {"name": name}} if name else "required"
    _, (reason, content, _, [(called, arguments)]) = ask(client, tools=TOOLS, tool_choice=choice)
    assert (reason, content) == ("tool_calls", None)
    assert called in ([name] if name else ["add", "sub"])
    assert json.loads(arguments) in ({"a": 7}, {"a": 8})


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tool_choice": "required"}, "tools lacks"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x'"),
        ({"tools": [{"type": "function"}], "tool_choice": "required"}, "function"),
        (
            {"tools": TOOLS, "tool_choice": "required", "response_format": {"type": "json_object"}},
            "format",
        ),
    ],
)
def test_a_call_that_cannot_be_forced_is_refused(client, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.chat.completions.create(model="tiny", messages=ASKED, **fields)
