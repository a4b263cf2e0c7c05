"""Both dialects make prompts and text as the library does."""

import pytest

from tests.api.test_chat import CHAT, PARTS, TOOL, WITH_TOOLS, calling, each_call, templated
from tests.api.test_text import PIECES, ids
from tests.server.serving import serving
from tests.tiny import open_engine, saying

SAID = ids("▁Paris", "鹚".encode(), "▁now", ".")
TOKENS = [" Paris", "", "", "鹚", " now", "."]


@pytest.fixture(scope="module")
def http(w0):
    with open_engine(w0, tokenizer=PIECES) as engine, serving(engine) as client:
        yield client


@pytest.mark.parametrize(("stop", "text"), [([], " Paris鹚 now."), (["鹚 n"], " Paris")])
def test_openais_text_and_tokens_agree(http, stop, text):
    body = saying(SAID) | {"prompt": "a", "stop": stop}
    (choice,) = http.ok("/v1/completions", **body, logprobs=2)["choices"]
    chunks = [each["choices"][0] for each in http.events("/v1/completions", **body, logprobs=0)]
    tokens = TOKENS[:-1] if stop else TOKENS
    assert (choice["text"], choice["logprobs"]["tokens"]) == (text, tokens)
    assert "".join(each["text"] for each in chunks) == text
    assert [token for each in chunks for token in each["logprobs"]["tokens"]] == tokens


def test_a_chats_tokens_have_their_bytes(http):
    reply = http.ok("/v1/chat/completions", **saying(SAID), input_ids=ids("a"), logprobs=True)
    entries = reply["choices"][0]["logprobs"]["content"]
    assert [each["token"] for each in entries] == TOKENS
    assert bytes(byte for each in entries for byte in each["bytes"]).decode() == " Paris鹚 now."


def test_sglangs_text_and_tokens_agree(http):
    params = saying(SAID)
    params["max_new_tokens"] = params.pop("max_tokens")
    asked = {"return_logprob": True, "return_text_in_logprobs": True, "logprob_start_len": 0}
    prompt = ids("a", "▁now")
    reply = http.ok(
        "/generate", input_ids=prompt, sampling_params=params, token_ids_logprob=SAID[3:4], **asked
    )
    meta = reply["meta_info"]
    assert reply["text"] == " Paris鹚 now."
    assert [text for *_, text in meta["input_token_logprobs"]] == ["a", " now"]
    assert [text for *_, text in meta["output_token_logprobs"]] == TOKENS
    assert meta["output_token_ids_logprobs"][3][0][2] == "鹚"


@pytest.mark.parametrize(
    ("template", "body", "text"),
    [
        (
            each_call("{{ c.function.arguments | tojson }}"),
            {"messages": calling('{"a":1}', content=None) + PARTS},
            'hi;f{"a": 1};sun;a b;',
        ),
        (
            WITH_TOOLS,
            {"tools": [TOOL], "tool_choice": "none", "chat_template_kwargs": {"mood": "!"}},
            "[f]!hi;bot:",
        ),
    ],
)
def test_a_chat_reaches_the_template_whole(w0, template, body, text):
    with templated(w0, template) as engine, serving(engine) as http:
        body = {"messages": CHAT, "max_tokens": 1, "return_token_ids": True} | body
        reply = http.ok("/v1/chat/completions", **body)
        assert engine.tokenizer.decode(reply["prompt_token_ids"]) == text
