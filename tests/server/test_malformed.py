"""Whatever comes, the answer is a result or a refusal, and the engine goes on."""

import json

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from rollout import RequestError, SamplingParams
from rollout.server import adapters, tokenizer
from rollout.server.openai.bodies import Chat, Completion
from rollout.server.sglang import bodies
from rollout.server.vllm import bodies as vllm
from tests.malformed import SEEDED
from tests.server.serving import sampling, traced
from tests.tiny import VOCAB

PROBE = sampling([1, 2, 3], sampling_seed=0, max_new_tokens=3)
ENDING = {"logit_bias": {"257": 1000}}  # Ends a sample whose limit has been taken away.
VLLM = "/inference/v1/generate"
GROUP = {"master_address": "127.0.0.1", "master_port": 0, "rank_offset": 0, "world_size": 0}
# No one change makes a call that could join a group, or pause the engine for good.
CALLS = {
    "/generate": (bodies.Generate, PROBE),
    "/v1/completions": (Completion, {"prompt": [1], "max_tokens": 2, **ENDING}),
    "/v1/chat/completions": (
        Chat,
        {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, **ENDING},
    ),
    VLLM: (vllm.Generate, {"token_ids": [1], "sampling_params": {"max_tokens": 2, **ENDING}}),
    "/abort_request": (bodies.Abort, {}),
    "/pause_generation": (bodies.Pause, {"mode": "never", "other": 1}),
    "/resume_memory_occupation": (bodies.Memory, {}),
    "/init_weights_update_group": (bodies.Join, GROUP),
    "/destroy_weights_update_group": (bodies.Named, {}),
    "/update_weights_from_distributed": (
        bodies.Bucket,
        {"names": ["a"], "dtypes": ["float32"], "shapes": [[1]]},
    ),
    "/update_weights_from_disk": (bodies.Checkpoint, {"model_path": "nowhere"}),
    "/weights_checker": (bodies.Check, {}),
    "/tokenize": (tokenizer.Tokenize, {"prompt": "Hi"}),
    "/detokenize": (tokenizer.Detokenize, {"tokens": [1]}),
    "/load_lora_adapter": (adapters.Load, {"lora_name": "a", "lora_path": "nowhere"}),
    "/v1/unload_lora_adapter": (adapters.Unload, {"lora_name": "a"}),
    "/pause": (vllm.Pause, {"mode": "never", "other": 1}),
    "/sleep": (vllm.Sleep, {"level": 3, "other": 1}),
    "/wake_up": (vllm.Wake, {}),
    "/abort_requests": (vllm.Abort, {}),
    "/init_weight_transfer_engine": (vllm.Join, {"init_info": GROUP}),
    "/update_weights": (vllm.Update, {"weight_dir": "nowhere"}),
    "/finish_weight_update": (vllm.Finish, {}),
    "/collective_rpc": (vllm.Rpc, {"method": "update_weights_nccl"}),
}
SAMPLING = list(CALLS)[:4]
NESTED = {"/generate": bodies.Sampling, VLLM: vllm.Sampling}  # In sampling_params.
SCHEMAS = {path: kind.model_json_schema() for path, (kind, _) in CALLS.items()}
EDGES = [-1, 0, 1, 2, 272, 2**31 - 1, 2**31, 2**64, -(2**70), 10**400, 1e-300, "\ud800", "\0", "~x"]
VALUES = st.recursive(
    st.sampled_from([None, True, *EDGES]) | st.floats() | st.text("a0{(é", max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["1", "role", "content", "type"]), inner, max_size=2)
    ),
    max_leaves=3,
)
# The dialects give these the names and the meanings that they have in `SamplingParams`.
SETTINGS = (
    "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "stop", "stop_token_ids",
)  # fmt: skip
UNSHRUNK = settings(SEEDED, phases=[Phase.generate])


def fields(kind):
    return st.sampled_from([field.alias or name for name, field in kind.model_fields.items()])


@st.composite
def changed_calls(draw):
    path = draw(st.sampled_from([*CALLS, *SAMPLING * 5]))
    kind, call = CALLS[path]
    if path in NESTED:
        own = {draw(fields(NESTED[path])): draw(VALUES)} if draw(st.booleans()) else {}
        call = call | {"sampling_params": call["sampling_params"] | ENDING | own}
        if own:
            return path, call
    return path, call | {draw(fields(kind)): draw(VALUES)}


@pytest.fixture(autouse=True)
def _the_engine_goes_on(http):
    before = traced(http.ok("/generate", **PROBE))
    yield
    assert traced(http.ok("/generate", **PROBE)) == before


def without_nulls(value):
    """A field that is null counts as absent."""
    if not isinstance(value, dict):
        return value
    return {name: without_nulls(each) for name, each in value.items() if each is not None}


def is_wrong(path, body):
    """Judged apart from the server: by the route's JSON Schema, and by the library's own rules."""
    if path == "/generate" and bodies.is_batch(body):
        return False  # The schema is that of one prompt.
    if not Draft202012Validator(SCHEMAS[path]).is_valid(body := without_nulls(body)):
        return True
    given = body.get("sampling_params", body)
    try:
        params = SamplingParams(**{name: given[name] for name in SETTINGS if name in given})
    except RequestError:
        return True
    return any(token >= VOCAB for token in params.stop_token_ids)


def checked_status(http, path, body):
    """A wrong body is refused. Any other gets a result, or a refusal for a cause of its own."""
    response = http.post(path, content=json.dumps(body))
    allowed = (400,) if is_wrong(path, body) else (200, 400, 404)
    assert response.status_code in allowed, (body, response.text)
    if response.status_code != 200:
        assert response.json()["error"]["message"]
    elif body.get("stream"):
        assert '"error"' not in response.text
        assert response.text.endswith("data: [DONE]\n\n")
    elif isinstance(response.json(), list):
        assert all("output_ids" in each for each in response.json())
    else:
        assert response.json().keys() & {"output_ids", "choices", "success", "tokens", "text"}
        assert "error" not in response.json()
    return response.status_code


def test_one_changed_field_is_refused_if_it_is_wrong(http):
    statuses = set()

    @settings(UNSHRUNK, max_examples=700)
    @given(changed_calls())
    def check(changed):
        statuses.add(checked_status(http, *changed))

    check()
    assert statuses >= {200, 400}


@pytest.mark.parametrize("path", SAMPLING)
def test_each_setting_is_refused_where_the_library_refuses_it(http, path):
    call = CALLS[path][1]
    for name in SETTINGS:
        statuses = set()
        for value in (-2, 1, 2.5, "1", [1], [VOCAB]):
            if path in NESTED:
                body = call | {"sampling_params": call["sampling_params"] | {name: value}}
            else:
                body = call | {name: value}
            statuses.add(checked_status(http, path, body))
        assert statuses == {200, 400}, name


def test_bodies_that_are_no_json_object(http):
    cut = st.integers(1, 50).map(lambda size: json.dumps(PROBE).encode()[:size])
    odd = st.sampled_from([b"[" * 100_000, b"[]", b"null", b'{"a":"\xff"}', b"\x80\x04N."])

    @settings(UNSHRUNK, max_examples=100)
    @given(st.sampled_from(list(CALLS)), st.binary(min_size=3) | cut | odd)
    def check(path, body):
        response = http.post(path, content=body)
        assert (response.status_code, "JSON" in response.text) == (400, True)

    check()


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/generate", PROBE | {"lora_path": "a"}, "no adapter 'a'"),
        ("/generate", PROBE | {"image_data": ["a"]}, "image_data"),
        ("/generate", sampling([1], ebnf="a"), "sampling_params.ebnf is not supported"),
        ("/generate", sampling([1], n=0), "sampling_params.n"),
        ("/generate", sampling([[1], [2]], n=2049), "4098 samples"),
        ("/generate", sampling([[1]] * 4097), "4097 samples"),
        ("/generate", sampling([1], n=4096, stop_token_ids=[1] * 4097), "entries, over"),
        ("/generate", sampling([[1], [2]]) | {"rid": ["a"]}, "rid has 1 entries for 2 prompts"),
        ("/generate", sampling([[1], ["a"]]), "prompt 1: input_ids.0"),
        ("/generate", {"text": []}, "text is an empty list"),
        ("/generate", PROBE | {"return_entropy": True}, "return_entropy is supported only as"),
        ("/generate", PROBE | {"custom_logit_processor": "gAROLg=="}, "custom_logit_processor"),
        ("/generate", sampling([1], custom_params={"a": 1}), "custom_params.a is not supported"),
        ("/generate", PROBE | {"return_sampling_mask": True}, "needs top_k, top_p"),
        ("/generate", sampling([999]), "999"),
        ("/generate", sampling([1] * 2048), "max_model_len"),
        ("/generate", sampling([1], logit_bias={"9" * 5000: 1}), "logit_bias"),
        ("/generate", {}, "input_ids or text"),
        ("/v1/completions", {"prompt": "a", "echo": True, "stream": True}, "echo"),
        ("/v1/completions", {"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ("/v1/completions", {"prompt": "a", "no_stop_trim": True}, "no_stop_trim"),
        ("/v1/completions", {"prompt": "a", "structured_outputs": {}}, "needs one of"),
        ("/v1/completions", {"prompt": "a", "structured_outputs": {"grammar": "a"}}, "grammar"),
        (VLLM, {"token_ids": [1], "sampling_params": {"n": 4097}}, "4097 samples"),
        (VLLM, {"token_ids": [1], "sampling_params": {"bad_words": ["a"]}}, "only if empty"),
        (VLLM, {"token_ids": [1], "features": {}}, "features is not supported"),
        (VLLM, {"token_ids": [1], "stream": True}, "stream"),
        ("/tokenize", {"prompt": ["a"] * 4097}, "4096"),
        ("/tokenize", {"prompt": "a" * 200_000}, "max_model_len"),
        ("/tokenize", {}, "prompt or messages"),
        ("/detokenize", {"tokens": [999]}, "999"),
        ("/load_lora_adapter", {"lora_name": "a", "lora_path": "."}, "--max-adapters"),
        ("/pause?mode=never", {}, "mode is supported only as"),
        ("/sleep?level=0", {}, "level is supported only as 1 or 2"),
        ("/wake_up?tag=weights", {}, "tag is not supported"),
        ("/update_weights", {}, "update_info or weight_dir"),
        ("/update_weights", {"update_info": {}}, "/init_weight_transfer_engine"),
        ("/update_weights", {"update_info": {"ipc_handles_pickled": "gAROLg=="}}, "ipc_handles"),
        ("/collective_rpc", {"method": "update_weights_ipc"}, "method is supported only as"),
        ("/weights_checker", {"action": "compare"}, "snapshot"),
        ("/v1/completions", {"prompt": [[1], [1] * 2048]}, "max_model_len"),
        ("/update_weight_version", {"new_version": "v" * 257}, "new_version"),
        ("/release_memory_occupation", {"tags": ["disk"]}, "tags.0"),
    ],
)
def test_a_refusal_names_its_cause(http, path, body, named):
    assert named in http.refused(400, path, **body)
