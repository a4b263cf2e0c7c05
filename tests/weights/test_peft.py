"""Each PEFT setting, read in each way: it gives PEFT's logprobs, or is refused by name."""

import json

import peft
import pytest
import torch
from peft import LoraConfig, get_peft_model

import rollout
from rollout import ModelError, RequestError, WeightError, WeightSender, train
from tests.tiny import exact_logprobs, open_engine, picked, random_ids, tiny_model
from tests.train.test_gradients import ours, theirs, worst_error
from tests.variants import variant_model
from tests.weights.test_updates import assert_serves, with_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = random_ids(40)
PAIR = [IDS[:1]], [IDS[1:]]
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]}
MERGED = {
    "bias": ("llama-biases", {"bias": "all"}),
    "init_lora_weights='pissa'": ("qwen3", {"init_lora_weights": "pissa"}),
    "modules_to_save": ("llama", {"modules_to_save": ["lm_head", "norm"]}),  # Its head is tied.
    "trainable_token_indices": ("gemma3", {"trainable_token_indices": [IDS[3], IDS[5]]}),
    "target_parameters": ("qwen3-moe", EXPERTS),
    "embed_tokens": ("gemma3", {"target_modules": ["embed_tokens", "v_proj"]}),
    "lm_head": ("llama", {"target_modules": ["lm_head"]}),
}


def lora(base, **settings):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return with_adapter(base, LoraConfig(**{"r": 4, "target_modules": ["q_proj"]} | settings))


def edit_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def shared(w0):
    with open_engine(w0, max_adapters=1) as engine:
        yield engine


@pytest.mark.parametrize("start", ["gaussian", "orthogonal", "mica", "nora"])
def test_a_start_that_keeps_the_base_is_an_adapter_like_any(shared, w0, start, tmp_path):
    if f"'{start}'" not in LoraConfig.__dataclass_fields__["init_lora_weights"].metadata["help"]:
        pytest.skip("this PEFT does not have it")
    model = lora(w0, init_lora_weights=start)
    model.save_pretrained(tmp_path)
    exact = picked(exact_logprobs(model, IDS[:1], IDS[1:]), IDS[1:]).tolist()
    for source in (model, tmp_path):
        shared.load_adapter("a", source)
        assert shared.logprob(*PAIR, adapter="a")[0].logprobs == pytest.approx(exact, abs=1e-4)


@pytest.mark.parametrize("start", ["lora_ga", "astra", "corda", "OLoRA", "pissa_niter_4", "later"])
def test_any_other_start_is_refused_but_for_a_live_merge(shared, w0, start, tmp_path):
    w0.save_pretrained(tmp_path)
    model = lora(w0)
    expected = rollout.checksums(model, torch.float32)
    model.peft_config["default"].init_lora_weights = start
    model.save_pretrained(tmp_path)
    for source in (model, tmp_path):
        with pytest.raises(WeightError, match=f"init_lora_weights='{start}'"):
            shared.load_adapter("a", source)
    with pytest.raises(WeightError, match=start):
        shared.update_weights(tmp_path)
    assert rollout.checksums(model, torch.float32) == expected


def test_a_setting_of_a_later_peft_is_refused_by_name_everywhere(shared, w0, tmp_path):
    w0.save_pretrained(tmp_path)
    model = train.align(lora(w0))
    model.save_pretrained(tmp_path)
    edit_settings(tmp_path, use_later=False, later_config=None)
    shared.load_adapter("a", tmp_path)

    edit_settings(tmp_path, use_later=True)
    model.peft_config["default"].use_later = True
    readers = (
        lambda source: shared.load_adapter("a", source),
        lambda source: rollout.checksums(source, torch.float32),
        shared.update_weights,
        WeightSender([]).send,
    )
    for source in (model, tmp_path):
        for read in readers:
            with pytest.raises(WeightError, match="use_later"):
                read(source)
        with pytest.raises(ModelError, match="use_later"):
            open_engine(source)
    for call in (train.align, lambda model: train.logprob(model, *PAIR)):
        with pytest.raises(ModelError, match="use_later"):
            call(model)
    with model.disable_adapter():
        assert rollout.checksums(model, torch.float32) == shared.checksums()


@pytest.mark.parametrize("named", MERGED)
def test_the_advice_to_merge_works_and_the_trainer_has_the_same_bits(named, device):
    variant, settings = MERGED[named]
    base = variant_model(variant, pad_token_id=None)
    model = lora(base, **settings).to(device)
    options = {"dtype": "float32", "cuda_graphs": False}
    with (
        open_engine(base, device, max_adapters=1, **options) as engine,
        pytest.raises(WeightError, match=f"{named}.*build the Engine from the PEFT model"),
    ):
        engine.load_adapter("a", model)
    with open_engine(model, device, **options) as engine:
        assert_serves(engine, model)
        exact = theirs(model)
        assert worst_error(ours(train.align(model, dtype="float32")), exact) < 1e-3
        torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1).step()
        for adapter in (torch.no_grad, model.disable_adapter):
            with adapter():
                engine.update_weights(model)
                assert engine.checksums() == rollout.checksums(model, torch.float32)
                assert train.logprob(model, *PAIR)[0].tolist() == engine.logprob(*PAIR)[0].logprobs


@pytest.mark.parametrize("named", [each for each in MERGED if "pissa" not in each])
def test_a_saved_adapter_merges_to_the_bits_of_the_live_one(named, tmp_path):
    variant, settings = MERGED[named]
    base = variant_model(variant).bfloat16()
    base.save_pretrained(tmp_path)
    model = lora(base, **settings)
    model.save_pretrained(tmp_path)
    state = torch.get_rng_state()
    assert rollout.checksums(tmp_path, torch.float32) == rollout.checksums(model, torch.float32)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (LoraConfig(target_modules=["q_proj"], use_dora=True), "use_dora"),
        (LoraConfig(target_modules=["q_proj"], lora_bias=True), "lora_bias"),
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "IA3"),
        (peft.AdaLoraConfig(target_modules=["q_proj"], total_step=1), "ADALORA"),
        (peft.LoHaConfig(target_modules=["q_proj"]), "LOHA"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_the_advice_to_let_peft_merge_works(config, named):
    base = variant_model("llama-biases")
    model = with_adapter(base, config)
    with open_engine(base, max_adapters=1) as engine:
        for call in (engine.update_weights, lambda model: engine.load_adapter("a", model)):
            with pytest.raises(WeightError, match=rf"{named}.*call merge_adapter\(\)"):
                call(model)
        with pytest.raises(ModelError, match=named):
            train.align(model)
        model.merge_adapter()
        engine.update_weights(model)
        model.unmerge_adapter()
        assert_serves(engine, model)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[1]), "alora_invocation_tokens"),
        (LoraConfig(layer_replication=[(0, 2), (1, 2)]), "layer_replication"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_merged_gets_no_advice(shared, config, named):
    model = get_peft_model(tiny_model(family="llama"), config)
    for call in (
        shared.update_weights,
        lambda m: shared.load_adapter("a", m),
        open_engine,
        train.align,
    ):
        with pytest.raises((WeightError, ModelError), match=f"{named}'?, which is not supported$"):
            call(model)


def test_the_advice_to_untie_works():
    model = tiny_model(tie_word_embeddings=True)
    with open_engine(model) as engine:
        model.lm_head.weight = torch.nn.Parameter(2 * model.lm_head.weight)
        with pytest.raises(WeightError, match="tie_word_embeddings=False"):
            engine.update_weights(model)
    model.config.tie_word_embeddings = False
    with open_engine(model) as engine:
        assert_serves(engine, model)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"lora_alpha": "8"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"alpha_pattern": [1]}, "alpha_pattern"),
        ({"peft_type": None}, "peft_type"),
        ({"bias": ["all"]}, "bias"),
    ],
)
def test_a_malformed_setting_is_named(shared, w0, changes, named, tmp_path):
    lora(w0).save_pretrained(tmp_path)
    edit_settings(tmp_path, **changes)
    with pytest.raises(WeightError, match=named):
        shared.load_adapter("a", tmp_path)


@pytest.mark.parametrize("named", ["trainable_token_indices", "target_parameters", "embed_tokens"])
def test_a_trainer_that_keeps_adapters_apart_drops_none(named):
    variant, settings = MERGED[named]
    model = train.align(lora(variant_model(variant), **settings), lora="adapter")
    with pytest.raises(ModelError, match="only a merged adapter can change"):
        train.logprob(model, *PAIR)


def test_an_aligned_model_refuses_a_batch_of_mixed_adapters(w0):
    model = train.align(lora(w0))
    with pytest.raises(RequestError, match="adapter_names"):
        model(torch.tensor([IDS]), adapter_names=["__base__"])
