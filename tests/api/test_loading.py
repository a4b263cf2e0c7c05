"""A folder or a hub id means what it means to transformers, and any other object is refused."""

import copy
import json
import shutil
import warnings
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import rollout
from rollout import ModelError, WeightError, train
from rollout.drafts import load_draft
from rollout.engine.models.registry import build_model
from rollout.loading import checkpoint_folder, find_model
from rollout.weights.checkpoint import shards
from tests.tiny import EOS, SMOL, fresh_probe, open_engine, tiny_config, tiny_model, tiny_tokenizer
from tests.weights.test_peft import edit_settings, lora
from tests.weights.test_updates import assert_serves

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
COMMITS = "a" * 40, "b" * 40


def digests(source):
    return rollout.checksums(source, torch.float32)


def found(name, **options):
    return find_model(name, None, needs_weights=True, **options)


def assert_every_reader_takes(folder, model):
    with open_engine(folder) as engine:
        assert_serves(engine, AutoModelForCausalLM.from_pretrained(folder).eval())
        assert engine.checksums() == digests(model)
        engine.sleep(level=2), engine.wake()
        engine.update_weights(folder)
        assert engine.checksums() == digests(model)
    policy = found(model)
    stored, live = (load_draft(x, policy, torch.float32, is_random=False) for x in (folder, model))
    assert torch.equal(stored.data, live.data)


def test_an_adapter_beside_the_model_is_applied(w0, tmp_path):
    w0.save_pretrained(tmp_path)
    (model := lora(w0)).save_pretrained(tmp_path)
    assert_every_reader_takes(tmp_path, model)


def test_an_adapter_alone_goes_on_the_model_that_it_names(w0, tmp_path):
    base, folder = tmp_path / "base", tmp_path / "adapter"
    w0.save_pretrained(base), tiny_tokenizer().save_pretrained(base)
    (model := lora(w0)).save_pretrained(folder)
    with pytest.raises(ModelError, match="base_model_name_or_path"):
        open_engine(folder)
    edit_settings(folder, base_model_name_or_path=str(base))
    assert_every_reader_takes(folder, model)
    assert found(folder).end_ids == (EOS,)
    assert {each.parent for each in shards(checkpoint_folder(folder))} == {base, folder}


def test_no_tensor_of_an_adapter_or_its_base_is_made_up_or_dropped(w0, tmp_path):
    w0.save_pretrained(tmp_path), lora(w0).save_pretrained(tmp_path)
    for path in (tmp_path / "adapter_model.safetensors", tmp_path / "model.safetensors"):
        good = {name: each.clone() for name, each in load_file(path).items()}
        for bad in (dict(list(good.items())[1:]), good | {"model.extra": torch.ones(1)}):
            save_file(bad, path)
            with pytest.raises(WeightError, match="missing or unknown"):
                digests(tmp_path)
        save_file(good, path)


def test_a_head_of_its_own_is_kept_though_the_config_says_tied(tmp_path):
    model = tiny_model()
    model.config.tie_word_embeddings = True
    model.save_pretrained(tmp_path)
    assert_every_reader_takes(tmp_path, model)

    tied = tiny_model(tie_word_embeddings=True)
    save_file({k: v.clone() for k, v in tied.state_dict().items()}, tmp_path / "model.safetensors")
    assert found(tmp_path).config.tie_word_embeddings
    tied.config.tie_word_embeddings = False
    assert fresh_probe(tied) == fresh_probe(tmp_path)


def test_a_single_file_that_hides_shards_gets_a_warning(w0, w1, tmp_path):
    w0.save_pretrained(tmp_path / "single"), w1.save_pretrained(tmp_path, max_shard_size="60KB")
    single = Path(shutil.copy(tmp_path / "single/model.safetensors", tmp_path))
    with pytest.warns(UserWarning, match="not the shards beside it; delete it"):
        assert digests(tmp_path) == digests(w0)
    single.unlink()
    with warnings.catch_warnings(action="error"):
        assert digests(tmp_path) == digests(w1)


def test_pickled_weights_and_a_file_that_the_config_names(w0, w1, tmp_path):
    w0.config.save_pretrained(tmp_path)
    torch.save(w0.state_dict(), tmp_path / "pytorch_model.bin")
    assert_every_reader_takes(tmp_path, w0)
    torch.save({"model.norm.weight": Path()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"pytorch_model\.bin"):
        open_engine(tmp_path)

    save_file(w1.state_dict(), tmp_path / "best.safetensors")
    config = w1.config.to_dict() | {"transformers_weights": "best.safetensors"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_every_reader_takes(tmp_path, w1)


def test_json_files_with_a_byte_order_mark(w0, tmp_path):
    w0.save_pretrained(tmp_path, max_shard_size="60KB")
    (model := lora(w0)).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7]}')
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    tiny_tokenizer().save_pretrained(tmp_path)
    loaded = found(tmp_path)
    assert (loaded.end_ids, digests(loaded.weights)) == ((7, EOS), digests(model))


def test_a_folder_with_only_tekken_json_brings_its_tokenizer(tmp_path):
    data = Path(pytest.importorskip("mistral_common").__file__).parent / "data"
    shutil.copy(data / "tekken_240911.json", tmp_path / "tekken.json")
    tiny_config("mistral").save_pretrained(tmp_path)
    policy = find_model(tmp_path, None, needs_weights=False)
    assert policy.tokenizer.encode("Hello") == [1, 22177]
    draft = load_draft(tmp_path, policy, torch.float32, is_random=True)
    assert draft.model.specs == build_model(tiny_config("mistral")).specs


def test_without_the_package_that_a_file_needs(w0, tmp_path, monkeypatch):
    for module in ("rollout.loading", "rollout.weights.peft_folder"):
        monkeypatch.setattr(f"{module}.find_spec", lambda name: None)
    w0.save_pretrained(tmp_path), (tmp_path / "tekken.json").touch()
    with pytest.warns(UserWarning, match="pip install mistral-common"):
        assert found(tmp_path).tokenizer is None
    lora(w0).save_pretrained(tmp_path)
    with pytest.raises(WeightError, match="pip install peft"):
        digests(tmp_path)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An offline cache. `cache(name, commit, branch)` is the folder to save a model in."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def snapshot(name, commit, branch="main"):
        (refs := tmp_path / f"models--{name.replace('/', '--')}" / "refs").mkdir(
            exist_ok=True, parents=True
        )
        (refs / branch).write_text(commit)
        return refs.parent / "snapshots" / commit

    return snapshot


def test_a_revision_is_resolved_once(w0, w1, cache, monkeypatch):
    w0.save_pretrained(cache("org/tiny", COMMITS[0]), max_shard_size="60KB")
    w1.save_pretrained(folder := cache("org/tiny", COMMITS[1], "later"))
    for revision in ("later", COMMITS[1]):
        assert found("org/tiny", revision=revision).weights == folder
        assert checkpoint_folder("org/tiny", revision) == folder
    for model, named in (("org/tiny", "could not be fetched"), (folder, "hub id"), (w0, "hub id")):
        with pytest.raises(ModelError, match=named):
            found(model, revision="absent")

    def then_main_moves(*arguments, real=huggingface_hub.snapshot_download, **options):
        path = real(*arguments, **options)
        cache("org/tiny", COMMITS[1])
        return path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", then_main_moves)
    assert digests(found("org/tiny").weights) == digests(w0)


def test_an_adapter_on_the_hub_goes_on_the_base_that_it_names(w0, cache):
    w0.save_pretrained(cache("org/tiny", COMMITS[0]))
    (model := lora(w0)).save_pretrained(folder := cache("org/tuned", COMMITS[1]))
    edit_settings(folder, base_model_name_or_path="org/tiny")
    copy.deepcopy(model).merge_and_unload().save_pretrained(folder)
    assert digests(found("org/tuned").weights) == digests(model)
    assert digests(checkpoint_folder("org/tuned")) == digests(model)


@pytest.mark.hub
def test_a_cache_with_only_the_files_that_transformers_needs(tmp_path, monkeypatch):
    whole = checkpoint_folder(SMOL)
    needed = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    copied = tmp_path / whole.parents[1].name
    # The cache's own list of the repository's files comes along, and tells that some are absent.
    shutil.copytree(whole.parents[1], copied, ignore=shutil.ignore_patterns("blobs", "snapshots"))
    (folder := copied / "snapshots" / whole.name).mkdir(parents=True)
    for name in needed:
        (folder / name).symlink_to(whole / name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    model = found(SMOL)
    assert (model.weights, model.tokenizer.eos_token) == (folder, "<|im_end|>")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=r"no weights .* in the cache"):
        found(SMOL)


def with_config(**changes):
    model = tiny_model(intermediate_size=32)
    vars(model.config).update(changes)
    return model


def with_part(name, part):
    model = tiny_model(intermediate_size=32)
    model.set_submodule(name, part)
    return model


ODD = {
    "another family": lambda: AutoModelForCausalLM.from_config(
        transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=9)
    ),
    "no head": lambda: transformers.AutoModel.from_config(tiny_config()),
    "a classifier": lambda: transformers.Qwen3ForSequenceClassification(tiny_config()),
    "no heads": lambda: with_config(num_attention_heads=0),
    "no vocabulary": lambda: with_config(vocab_size=None),
    "no rotary factor": lambda: with_config(rope_parameters={"rope_type": "linear"}),
    "another decoder": lambda: with_part("model", torch.nn.Linear(2, 2)),
    "a lazy head": lambda: with_part("lm_head", torch.nn.LazyLinear(3)),
    "on meta": lambda: lora(tiny_model()).to("meta"),
    "no model": lambda: torch.nn.Linear(2, 2),
    "a config": tiny_config,
    "a class": lambda: AutoModelForCausalLM,
    "a long name": lambda: "/" + "x" * 5000,
}  # fmt: skip


@pytest.mark.parametrize("kind", ODD)
def test_an_odd_model_gets_one_of_our_errors_everywhere(kind, w0):
    model = ODD[kind]()
    for call in (open_engine, lambda each: open_engine(w0, speculation=each)):
        with pytest.raises(ModelError):
            call(model)
    with pytest.raises(ModelError):
        train.logprob(train.align(model), [[1]], [[2]])
    with open_engine(w0, max_adapters=1) as engine:
        for call in (engine.update_weights, lambda each: engine.load_adapter("a", each)):
            with pytest.raises(WeightError):
                call(model)
        assert engine.checksums() == digests(w0)
