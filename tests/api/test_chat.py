"""Messages become the tokenizer's own ids, and nothing in them is dropped without a word."""

import json

import numpy as np
import pytest
import torch

from rollout import RequestError, SamplingParams
from tests.api.test_text import mistral_tokenizer
from tests.tiny import open_engine, saying, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("error:the chat template")

ONE = SamplingParams(max_tokens=1, seed=0)
CHAT = [{"role": "user", "content": "hi"}]
PARTS = [{"role": "user", "content": [{"type": "text", "text": t} for t in ("a ", "b")]}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
WITH_TOOLS = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{{ mood }}"
    "{% for m in messages %}{{ m.content }};{% endfor %}{{ 'bot:' if add_generation_prompt }}"
)


def each_message(body):
    return "{% for m in messages %}" + body + ";{% endfor %}"


def each_call(body):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}" + body + "{% endfor %}"
    return each_message("{{ m.content }}" + calls)


def calling(arguments, **more):
    call = {
        "id": "abcdefghi",
        "type": "function",
        "function": {"name": "f", "arguments": arguments},
    }
    reply = {"role": "tool", "tool_call_id": "abcdefghi", "name": "f", "content": "sun"}
    return [*CHAT, {"role": "assistant", "tool_calls": [call], **more}, reply]


def templated(model, template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return open_engine(model, tokenizer=tokenizer)


def seen(engine, prompt, **options):
    return engine.tokenizer.decode(engine.submit(prompt, ONE, **options).result()[0].prompt_ids)


TAKES_PARTS = (
    "{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}<{{ p.text }}>{% endfor %}{% endif %}"
)
TAKES_BOTH = "{% set a = c.function.arguments %}{{ a if a is string else a | tojson }}"


@pytest.mark.parametrize(
    ("template", "messages", "text"),
    [
        (each_message("{{ m.content if m.content is string }}"), PARTS, "a b;"),
        (each_message("{{ m.content }}"), PARTS, "a b;"),
        (each_message("{{ m.content | tojson }}"), PARTS, '"a b";'),
        (each_message("{{ '>' + m.content }}"), PARTS, ">a b;"),
        (each_message(TAKES_PARTS), PARTS, "<a ><b>;"),
        (each_message("{{ m.content }}"), [{"role": "user", "content": ["a", "b"]}], "ab;"),
        (each_message("{{ m.content | tojson }}"), [{"role": "tool", "content": [1]}], "[1];"),
        (each_call("{{ c.function.arguments | tojson }}"), calling('{"a":1}'), 'hi;f{"a": 1};sun;'),
        (each_call("{{ c.function.arguments | tojson }}"), calling({"a": 1}), 'hi;f{"a": 1};sun;'),
        (each_call("{{ c.function.arguments | items | list }}"), calling(""), "hi;f[];sun;"),
        (each_call("{{ '=' + c.function.arguments }}"), calling('{"a":1}'), 'hi;f={"a":1};sun;'),
        (each_call(TAKES_BOTH), calling('{"a":1}', content=None), 'hi;f{"a":1};sun;'),
        (each_call("{{ '(' + m.content }}"), calling({}, content=None), "hi;f(;sun;"),
    ],
)
def test_each_form_reaches_each_kind_of_template(w0, template, messages, text):
    before = json.dumps(messages)
    with templated(w0, template) as engine:
        assert seen(engine, messages) == text
    assert json.dumps(messages) == before


def test_tools_and_variables_reach_the_template_from_every_call(w0):
    def add(a: int):
        """Adds.

        Args:
            a: A number.
        """

    options = {"tools": [TOOL, add], "chat_template_kwargs": {"mood": "!"}}
    with templated(w0, WITH_TOOLS) as engine:
        assert seen(engine, CHAT, **options) == "[f][add]!hi;bot:"
        (rollout,) = engine.generate(CHAT, ONE, **options)
        assert engine.tokenizer.decode(rollout.prompt_ids) == "[f][add]!hi;bot:"
        assert engine.logprob(CHAT, rollout.token_ids, **options)[0].logprobs == rollout.logprobs
        begun = [*CHAT, {"role": "assistant", "content": "I"}]
        assert seen(engine, begun, chat_template_kwargs={"continue_final_message": True}) == "hi;I"
        assert seen(engine, CHAT, chat_template_kwargs={"add_generation_prompt": False}) == "hi;"
        table = np.array([{"role": "user", "content": "hi", "tool_calls": None}])  # From Parquet.
        assert seen(engine, table, tools=np.array([TOOL])) == "[f]hi;bot:"


@pytest.mark.parametrize(
    ("messages", "options", "dropped"),
    [
        ([{"role": "developer", "content": "x"}, *CHAT], {}, "content of a 'developer' message"),
        (calling({}), {}, "tool_calls of a 'assistant' message"),
        ([CHAT[0] | {"reasoning_content": "x"}], {}, "'reasoning_content'"),
        (CHAT, {"tools": [TOOL]}, "'tools'"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}, "'enable_thinking'"),
    ],
)
def test_what_a_template_leaves_out_is_named(w0, messages, options, dropped):
    template = each_message("{{ m.content if m.role in ('user', 'tool') }}")
    with templated(w0, template) as engine, pytest.warns(UserWarning, match=dropped):
        engine.submit(messages, ONE, **options)


def test_what_cannot_be_rendered_is_refused_by_name(w0):
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]
    with templated(w0, each_call("{{ c.function.arguments | tojson }}")) as engine:
        for cause, (prompt, options) in {
            "message 0 of the prompt has a part of type 'image_url'": (picture, {}),
            "arguments are not JSON": (calling("{oops"), {}),
            "the prompt is none": ("text", {"tools": [TOOL]}),
            "tools must be a list": (CHAT, {"tools": TOOL}),
            "cannot set 'chat_template'": (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}),
            "cannot set 'truncation'": (CHAT, {"chat_template_kwargs": {"truncation": True}}),
            "the chat template failed": ([{"role": "user", "content": "\ud83d"}], {}),
            "has pixel_values": ({"input_ids": [1], "pixel_values": [0]}, {}),
            "one row of input_ids, not 2": ({"input_ids": [[1], [2]]}, {}),
        }.items():
            with pytest.raises(RequestError, match=cause):
                engine.submit(prompt, ONE, **options)


def test_mistrals_own_tokenizer_gives_its_control_tokens(tmp_path):
    tokenizer = mistral_tokenizer(tmp_path)
    model = tiny_model(family="mistral", vocab_size=len(tokenizer))
    with open_engine(model, tokenizer=tokenizer) as engine:
        for chat, tools in ((CHAT, None), (PARTS, None), (calling('{"a": 1}'), [TOOL])):
            (rollout,) = engine.generate([chat], ONE, tools=tools)
            own = tokenizer.apply_chat_template(chat, tools=tools, return_dict=False)
            assert rollout.prompt_ids == own


@pytest.mark.parametrize("tensors", [None, "np", "pt"])
def test_what_a_tokenizer_returns_is_a_prompt(w0, tensors):
    tokenizer, chats = tiny_tokenizer(), [CHAT, [{"role": "user", "content": "a longer one"}]]
    tokenizer.pad_token, tokenizer.padding_side = "<e>", "left"

    def encoded(chat):
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": tensors}
        return tokenizer.apply_chat_template(chat, **options)

    with open_engine(w0, tokenizer=tokenizer) as engine:
        wanted = engine.generate(chats, ONE)
        assert engine.generate(encoded(chats), ONE) == wanted
        assert engine.generate(list(map(encoded, chats)), ONE) == wanted
        assert engine.generate(encoded(CHAT), ONE) == wanted[:1]
        assert engine.submit(encoded(CHAT), ONE).result() == wanted[:1]
        assert engine.logprob(encoded(chats), ["a", "b"]) == engine.logprob(chats, ["a", "b"])


def test_scalars_and_arrays_mean_what_their_plain_forms_mean(w0, device):
    plain = {
        "n": 2, "seed": 3, "max_tokens": 4, "temperature": 0.5, "top_k": 9, "ignore_eos": True,
        "stop_token_ids": 7, "thinking_budget": 2, "top_logprobs": 1,
    }  # fmt: skip
    lists = {"stop": ["ab"], "thinking_tokens": (8, 9), "logit_bias": {5: -np.inf, 6: 2.0}}
    with open_engine(w0, device, tokenizer=tiny_tokenizer(), seed=torch.tensor(1)) as engine:
        wanted = engine.generate([[1, 2], "x"], SamplingParams(**plain, **lists))
        for wrap in (np.asarray, lambda x: np.asarray(x)[()], lambda x: torch.tensor(x).to(device)):
            params = SamplingParams(
                **{name: wrap(value) for name, value in plain.items()},
                stop=np.array(["ab"]),
                thinking_tokens=wrap([8, 9]),
                logit_bias={np.int8(5): wrap(-np.inf), torch.tensor(6): wrap(2.0)},
            )
            assert params == SamplingParams(**plain, **lists)
            assert engine.generate([[wrap(1), wrap(2)], np.str_("x")], params) == wanted
            engine.sleep(wrap(1)), engine.wake()
        assert engine.generate(np.array(["x", "y"]), ONE) == engine.generate(["x", "y"], ONE)
    schema = {"type": "integer", "maximum": np.int64(3), "enum": np.arange(2)}
    assert SamplingParams(json_schema=schema).json_schema.endswith('3, "enum": [0, 1]}')


THINKS = "{{ '<think>' if opens }}"


@pytest.mark.parametrize(
    "template",
    [
        each_message("{{ m.content }}") + "{{ 'bot:' if add_generation_prompt }}" + THINKS,
        each_message("[INST]{{ m.content }}[/INST]") + THINKS,
        None,
    ],
    ids=["generation prompt", "none added", "no template"],
)
@pytest.mark.parametrize("opens", [False, True])
def test_only_the_open_turns_reasoning_counts(w0, template, opens):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template, (opening, closing) = template, (262, 263)
    system = "Reason after <think>, at length."
    prompt, options = f"{system}<e>" + "<think>" * opens, {}
    if template:
        prompt = [{"role": "system", "content": system}, *CHAT]
        options = {"chat_template_kwargs": {"opens": opens}}
    said = [opening] * (not opens) + [10, 11, 12]
    with open_engine(w0, tokenizer=tokenizer) as engine:
        params = SamplingParams(**saying(said), thinking_budget=2)
        (rollout,) = engine.submit(prompt, params, **options).result()
    assert rollout.token_ids == [*said[:-1], closing]


def test_a_turn_that_the_model_starts_counts_as_it_would_in_a_prompt(w0):
    with open_engine(w0, tokenizer=tiny_tokenizer()) as engine:
        said = [258, *engine.tokenizer.encode("bot:", add_special_tokens=False), 10, 11, 12]
        settings = {"thinking_budget": 5, "thinking_tokens": (258, 259)}
        for cut in range(len(said)):
            params = SamplingParams(**saying(said[cut:]), **settings)
            assert engine.generate([1, *said[:cut]], params)[0].token_ids == said[cut:]
