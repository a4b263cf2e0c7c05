"""A rollout's text, its stream and its stop strings agree, however its characters are cut."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from rollout import SamplingParams
from rollout.prompts import Vocabulary
from tests.tiny import SMOL, open_engine, piece_tokenizer, saying, tiny_model, tiny_tokenizer

PIECES = piece_tokenizer()
TEXT = "Grüße,  鹚曦\n😀🧑‍🚀 ok \ufffd."


def ids(*pieces):
    """Bytes stand for their byte tokens."""
    names = [[f"<0x{b:02X}>" for b in p] if isinstance(p, bytes) else [p] for p in pieces]
    return PIECES.convert_tokens_to_ids([name for some in names for name in some])


@pytest.fixture(scope="module")
def engine(w0, device):
    with open_engine(w0, device, tokenizer=PIECES) as engine:
        yield engine


@pytest.mark.parametrize(
    ("prompt", "output", "stop", "text"),
    [
        (ids("a"), ids("▁Paris", "▁now", "."), None, " Paris now."),
        (ids("a"), ids("▁Paris", "▁now", "."), " Paris", " Paris"),
        (ids("a"), ids("▁Paris", "鹚曦\n".encode(), "▁now"), "\n", " Paris鹚曦\n"),
        (ids("a"), ids("鹚曦".encode(), "."), "曦", "鹚曦"),
        (ids("a"), ids("é".encode(), b"\x80\n", "."), "\n", "é\ufffd\n"),  # A stray byte.
        (ids("a"), ids(".", b"\xe9\xb9"), None, ".\ufffd"),  # Cut short.
        (
            ids("a", b"\xe9\xb9"),
            ids(b"\x9a", "▁now", "."),
            "鹚 n",
            "鹚 now",
        ),  # Begun in the prompt.
        (ids("a", b"\xe9\xb9"), ids("▁now", "."), None, " now."),  # Left unfinished there.
        (ids("a"), [*ids("▁now"), 270, *ids("</s>", "▁Paris", ".")], "</s> P", " now Paris"),
    ],
)
def test_text_stream_and_stop_agree(engine, prompt, output, stop, text):
    engine.pause()
    request = engine.submit(prompt, SamplingParams(**saying(output), stop=stop, ignore_eos=True))
    stream = request.stream()
    engine.resume()
    (rollout,) = request.result()
    assert (rollout.text, rollout.stop_reason) == (text, stop)
    assert "".join(delta.text for delta in stream) == text


def mistral_tokenizer(folder):
    mistral_common = pytest.importorskip("mistral_common")
    tiny_model(family="mistral").config.save_pretrained(folder)
    data = Path(mistral_common.__file__).parent / "data"
    shutil.copy(data / "tekken_240911.json", folder / "tekken.json")
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    "load",
    [
        lambda _: tiny_tokenizer(),
        mistral_tokenizer,
        pytest.param(lambda _: AutoTokenizer.from_pretrained(SMOL), marks=pytest.mark.hub),
    ],
    ids=["bytes", "tekken", "smol"],
)
def test_token_by_token_the_text_is_the_tokenizers_own(load, tmp_path):
    tokenizer = load(tmp_path)
    vocabulary, rng = Vocabulary(len(tokenizer) + 9, tokenizer), np.random.default_rng(0)
    real = tokenizer.encode(TEXT, add_special_tokens=False)
    for output in (real, *(rng.permutation(real).tolist() for _ in range(20))):
        detokenizer = vocabulary.detokenizer([])
        pieces = [detokenizer.add([token]) for token in output] + [detokenizer.add([], final=True)]
        assert "".join(pieces) == tokenizer.decode(output)
    assert vocabulary.detokenizer([]).add([len(tokenizer) + 3, *real]) == TEXT


def test_a_tokenizer_that_raises_fails_only_the_request_that_meets_it(w0):
    class Fragile(type(PIECES)):
        def decode(self, tokens, **options):
            if 9 in tokens:
                raise KeyError(9)
            return super().decode(tokens, **options)

    tokenizer = Fragile(tokenizer_object=PIECES.backend_tokenizer)
    with open_engine(w0, tokenizer=tokenizer) as engine:
        engine.pause()
        bad = engine.submit([5], SamplingParams(**saying([7, 9, 8]), stop="x"))
        good = engine.submit([5], SamplingParams(**saying(ids("▁now", ".", "a")), stop="x"))
        engine.resume()
        assert isinstance(bad.exception(), KeyError)
        assert good.result()[0].text == " now.a"
