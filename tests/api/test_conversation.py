"""Episodes kept as ids, under real chat templates."""

import asyncio
import json
from functools import cache
from importlib.resources import files

import pytest

from rollout import EngineStateError, RequestError, SamplingParams, to_batch, train
from rollout.chat.replies import Parts, ReplyParser, response_template
from tests.tiny import open_engine, saying, tiny_model, tiny_tokenizer

pytest.importorskip("trl")

HERMES = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": "2"}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n"
    "</function>\n</tool_call>"
)
LLAMA = '{"name": "add", "parameters": {"a": 1, "b": "2"}}'
# By template: the id that ends a turn, and a turn with a call.
FAMILIES = {
    "qwen3": ("<|im_end|>", f"<think>\nHm.\n</think>\n\n{HERMES}"),
    "qwen3_5_think": ("<|im_end|>", f"Hm.\n</think>\n\n{XML}"),
    "llama3_1": ("<|eot_id|>", LLAMA),
    "smollm2": ("<|im_end|>", HERMES),
}
ASKED = [{"role": "user", "content": "Add."}]
RESULT = {"role": "tool", "content": "3"}
SHORT = SamplingParams(seed=0, max_tokens=5)


def add(a: int, b: str):
    """Adds.

    Args:
        a: One.
        b: Another.
    """


@cache
def tokenizer_of(family):
    """Its last id is a whole turn with a call."""
    tokenizer, (end, call) = tiny_tokenizer(), FAMILIES[family]
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{family}.jinja").read_text()
    tokenizer.add_special_tokens({"eos_token": end})
    tokenizer.add_tokens([f"{call} "])
    return tokenizer


def calling(family):
    tokenizer = tokenizer_of(family)
    return SamplingParams(**saying([len(tokenizer) - 1, tokenizer.eos_token_id]))


@pytest.fixture
def engine(w0):
    with open_engine(w0, tokenizer=tokenizer_of("qwen3")) as engine:
        yield engine


@pytest.mark.parametrize("family", FAMILIES)
def test_an_episode_holds_what_was_sampled_and_the_trainer_agrees(w0, device, family):
    tokenizer, tools = tokenizer_of(family), None if family == "smollm2" else [add]
    with open_engine(w0, device, tokenizer=tokenizer) as engine:
        chat = engine.conversation(ASKED, tools=tools)
        replies = [chat.generate(calling(family))]
        chat.add(RESULT)
        chat.add(RESULT | {"content": "4"})
        replies.append(chat.generate(SHORT))
        chat.add({"role": "user", "content": "Again."})
        replies.append(chat.generate(SHORT))

    (call,) = replies[0].tool_calls
    assert (call.name, call.arguments, call.error) == ("add", {"a": 1, "b": "2"}, None)
    assert (replies[0].content, replies[0].reasoning) == ("", "Hm." * ("qwen" in family))
    assert [m["role"][0] for m in chat.messages] == list("uattaua")
    sampled = [token for each in replies for token in each.rollout.token_ids]
    assert [t for t, kept in zip(chat.token_ids, chat.loss_mask, strict=True) if kept] == sampled
    assert replies[2].rollout.cached_tokens > len(replies[1].rollout.prompt_ids) - 64

    # Between the turns lies what the template writes, with a closing id for the turn that was cut.
    whole = tokenizer.apply_chat_template(
        chat.messages[:4], tools=tools, add_generation_prompt=True, tokenize=False
    )
    first, second, third = (each.rollout for each in replies)
    between = tokenizer.decode(second.prompt_ids[len(first.prompt_ids) + 1 :])
    assert between.startswith(tokenizer.eos_token)
    assert whole.endswith(between)
    assert "3" in between
    assert third.prompt_ids[len(second.prompt_ids) + 5] == tokenizer.eos_token_id

    model = train.align(tiny_model().to(device))
    (logprobs,) = train.logprob(model, [chat.prompt_ids], [chat.completion_ids])
    batch = to_batch([chat, first], pad_id=0)
    mask = batch.completion_mask[0]
    assert logprobs.cpu()[mask[len(chat.prompt_ids) :]].tolist() == batch.logprobs[0, mask].tolist()
    assert batch.logprobs[0, mask].tolist() == [x for r in replies for x in r.rollout.logprobs]
    assert batch.input_ids[0].tolist() == chat.token_ids


def parsed(family, text, cut=None, tokenizer=None):
    template = response_template(tokenizer or tokenizer_of(family), [add])
    parser = ReplyParser(template, "<|im_start|>assistant\n", [add])
    pieces = [text[at : at + cut] for at in range(0, len(text), cut)] if cut else [text]
    parts = Parts()
    for piece in pieces:
        parts.extend(parser.add(piece))
    return parts.extend(parser.add("", final=True))


@pytest.mark.parametrize(
    ("family", "text", "name", "error"),
    [
        ("qwen3", '<tool_call>{"name": "add", "arguments": {</tool_call>', "", "JSON object"),
        ("qwen3", '<tool_call>{"name": "add", "argum', "", "JSON object"),
        ("qwen3", "<tool_call>[1]</tool_call>", "", "JSON object"),
        ("qwen3", '<tool_call>{"name": 3}</tool_call>', "", "names no function"),
        ("qwen3", '<tool_call>{"name": "add", "arguments": 1}</tool_call>', "add", "arguments"),
        ("qwen3", f"<tool_call>{'[' * 100_000}</tool_call>", "", "recursion"),
        ("qwen3_5_think", "<tool_call>add 1</tool_call>", "", "names no function"),
        ("llama3_1", '{"name": "add", "parameters": {"a": }}', "add", "arguments"),
    ],
    ids=range(8),
)
def test_a_malformed_call_is_data(family, text, name, error):
    (call,) = parsed(family, text).tool_calls
    assert (call.name, call.arguments) == (name, {})
    assert error in call.error
    assert call.text
    assert call.text in text


@pytest.mark.parametrize(
    ("family", "call"), [("qwen3", HERMES), ("qwen3_5_think", XML)], ids=["json", "xml"]
)
def test_the_parts_do_not_depend_on_where_the_text_is_cut(family, call):
    text = f"<think>\n a <b \n</think>\n\nSo:\n <x>\n{call}\n<tool_call>?</tool_call>\n{call}\n"
    whole = parsed(family, text)
    assert (whole.reasoning, whole.content) == ("a <b", "So:\n <x>")
    assert [each.error is None for each in whole.tool_calls] == [True, False, True]
    assert all(parsed(family, text, cut) == whole for cut in (1, 2, 7))


def test_a_tokenizers_own_response_template_is_followed():
    from trl.chat_template_utils import qwen3_template

    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].tool_calls }}"
    with pytest.raises(RequestError, match="response_template"):
        response_template(tokenizer, [add])
    tokenizer.response_template = qwen3_template
    parts = parsed(None, f"Hi.{HERMES}<tool_call>{{</tool_call><|im_end|>", None, tokenizer)
    assert parts.content == "Hi."
    assert [(each.name, bool(each.error)) for each in parts.tool_calls] == [("add", 0), ("", 1)]


def test_a_turn_that_was_cut_goes_on_as_if_it_had_not_been(engine):
    whole, cut = engine.conversation(ASKED), engine.conversation(ASKED)
    whole.generate(SamplingParams(seed=0, max_tokens=10))
    cut.generate(SHORT), cut.generate(SHORT)
    assert (cut.token_ids, cut.logprobs) == (whole.token_ids, whole.logprobs)
    assert cut.messages == whole.messages


def test_forks_go_on_by_themselves_and_may_be_awaited(engine):
    async def both(chats):
        params = (SamplingParams(seed=0, first_sample=n, max_tokens=5) for n in range(2))
        return await asyncio.gather(*map(type(chat).generate_async, chats, params))

    chat = engine.conversation(ASKED, tools=[add])
    chat.generate(calling("qwen3"))
    chat.add(RESULT)
    before, forks = json.dumps([chat.messages, chat.token_ids]), [chat.fork(), chat.fork()]
    asyncio.run(both(forks))
    assert json.dumps([chat.messages, chat.token_ids]) == before
    chat.generate(SHORT)
    assert chat.token_ids == forks[0].token_ids != forks[1].token_ids


def test_a_refused_or_cancelled_call_changes_nothing(engine):
    async def cancel(chat):
        turn = asyncio.ensure_future(chat.generate_async())
        await asyncio.sleep(0)
        with pytest.raises(EngineStateError, match="taking a turn"):
            chat.fork()
        turn.cancel()
        await asyncio.wait([turn])

    with pytest.raises(RequestError, match="chat messages"):
        engine.conversation("Add.")
    chat = engine.conversation(ASKED, tools=[add])
    with pytest.raises(RequestError, match="call generate"):
        chat.add(RESULT)
    chat.generate(calling("qwen3"))
    twin = chat.fork()
    for call, named in [
        (chat.generate, "add"),
        (lambda: chat.add({"role": "assistant", "content": "I"}), "only be generated"),
        (lambda: chat.add("3"), "role"),
    ]:
        with pytest.raises(RequestError, match=named):
            call()
    chat.add(RESULT), twin.add(RESULT)
    with pytest.raises(RequestError, match="n=2"):
        chat.generate(SamplingParams(n=2))
    engine.pause()
    asyncio.run(cancel(chat))
    engine.resume()
    assert chat.generate(SHORT) == twin.generate(SHORT)
    assert chat.messages == twin.messages
