"""LoRA adapters, as AReaL, prime-rl and TRL load them."""

import pytest
import torch

from rollout import SamplingParams
from tests.server.serving import choice_traced, sampling, serving, traced, until
from tests.tiny import open_engine, tiny_model, trace

peft = pytest.importorskip("peft")
CALL = sampling([1, 2], sampling_seed=0, max_new_tokens=4)


@pytest.fixture(scope="module")
def adapters(w0, tmp_path_factory):
    """Each one's folder, and what it draws in process."""
    found = []
    with open_engine(w0, max_adapters=1) as engine, torch.random.fork_rng(devices=[]):
        for seed in range(3):
            torch.manual_seed(seed)
            config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
            folder = str(tmp_path_factory.mktemp("adapter"))
            peft.get_peft_model(tiny_model(), config).save_pretrained(folder)
            engine.load_adapter("a", folder)
            params = SamplingParams(seed=0, max_tokens=4, adapter="a")
            found.append((folder, *trace(engine.generate([1, 2], params))))
    assert len({str(drawn) for _, drawn in found}) == 3
    return found


@pytest.fixture
def engine(w0):
    with open_engine(w0, max_adapters=2) as engine:
        yield engine


@pytest.fixture
def http(engine):
    with serving(engine) as client:
        yield client


def load(http, name, folder):
    http.ok("/load_lora_adapter", lora_name=name, lora_path=folder)


def test_every_dialect_samples_and_scores_with_an_adapter(http, adapters):
    load(http, "a", adapters[0][0])
    folder, wanted = adapters[1]
    http.ok("/v1/load_lora_adapter", lora_name="a", lora_path=folder, load_inplace=True)
    assert [each["id"] for each in http.get("/v1/models").json()["data"]] == ["tiny", "a"]
    assert traced(http.ok("/generate", **CALL, lora_path="a")) == wanted
    assert traced(http.ok("/generate", **CALL)) != wanted
    params = {"seed": 0, "max_tokens": 4, "logprobs": 0}
    reply = http.ok("/inference/v1/generate", model="a", token_ids=[1, 2], sampling_params=params)
    assert choice_traced(*reply["choices"]) == wanted
    call = {"model": "a", "prompt": [1, 2, *wanted[0]], "max_tokens": 0, "logprobs": 0}
    (choice,) = http.ok("/v1/completions", **call, echo=True)["choices"]
    assert choice["logprobs"]["token_logprobs"][2:] == wanted[1]
    http.ok("/v1/unload_lora_adapter", lora_name="a")
    assert "not 'a'" in http.refused(404, "/v1/completions", **call, echo=True)


def test_a_new_name_takes_the_room_of_the_oldest_idle_adapter(http, engine, adapters, background):
    for version, (folder, wanted) in enumerate(adapters):
        load(http, f"v{version}", folder)
        assert traced(http.ok("/generate", **CALL, lora_path=f"v{version}")) == wanted
    assert engine.adapters.keys() == {"v1", "v2"}

    http.ok("/pause_generation")
    first = background(http.ok, "/generate", **CALL, lora_path="v1")
    until(lambda: engine.stats()["waiting"] == 1)
    load(http, "v3", adapters[0][0])
    assert engine.adapters.keys() == {"v1", "v3"}
    second = background(http.ok, "/generate", **CALL, lora_path="v3")
    until(lambda: engine.stats()["waiting"] == 2)
    full = http.refused(503, "/load_lora_adapter", lora_name="v4", lora_path=adapters[0][0])
    assert "--max-adapters" in full
    http.ok("/continue_generation")
    assert [traced(first.result()), traced(second.result())] == [adapters[1][1], adapters[0][1]]


def test_a_refused_adapter_evicts_nothing(http, engine, adapters, tmp_path):
    load(http, "a", adapters[0][0]), load(http, "b", adapters[1][0])
    for name, settings, saving in (("pickled", {}, False), ("wide", {"r": 32}, True)):
        config = peft.LoraConfig(target_modules="all-linear", **settings)
        model = peft.get_peft_model(tiny_model(), config)
        model.save_pretrained(tmp_path / name, safe_serialization=saving)
    for name, folder, cause in (
        ("c", tmp_path / "pickled", "a pickle"),
        ("c", tmp_path / "wide", "rank 32"),
        ("c", tmp_path, "must hold an adapter"),
        ("c", "some/hub-id", "not a folder"),
        ("tiny", adapters[2][0], "own name"),
    ):
        body = {"lora_name": name, "lora_path": str(folder)}
        assert cause in http.refused(400, "/load_lora_adapter", **body)
    assert engine.adapters.keys() == {"a", "b"}
