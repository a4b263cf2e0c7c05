"""The command lines that wrote the files in format_1/, and the model that they ran on."""

import shutil
from pathlib import Path

from safetensors.torch import save_file

from tests.golden.weights import portable_weight

FOLDER = Path(__file__).with_name("format_1")
# Each is a command, its input and its flags. Its name is that of its output.
RUNS = {
    "generate": ("generate", "rows", "-n 3 --max-tokens 4"),
    "generate_with_flags": (
        "generate",
        "rows",
        "-n 2 --seed 5 --max-tokens 2 --temperature 0.7 --top-k 3 --top-logprobs 2 --return-mask "
        '--stop ab --logit-bias {"7":1} --dtype float32 --max-model-len 128 --vocab-limit 262',
    ),
    "generate_with_a_gap": (
        "generate",
        "rows_with_a_bad_one",
        "-n 2 --max-tokens 2 --skip-bad-rows",
    ),
    "score": ("score", "rows", "--temperature 0.5 --entropy"),
    "score_with_a_gap": ("score", "rows_with_a_bad_one", "--skip-bad-rows"),
}

# Over 512 KiB, from where the run's digest reads only samples of a file.
HIDDEN, INNER, VOCAB = 64, 768, 272
SHAPES = {
    "model.embed_tokens": (VOCAB, HIDDEN),
    **{f"model.layers.0.self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"},
    "model.layers.0.mlp.gate_proj": (INNER, HIDDEN),
    "model.layers.0.mlp.up_proj": (INNER, HIDDEN),
    "model.layers.0.mlp.down_proj": (HIDDEN, INNER),
    "model.layers.0.input_layernorm": (HIDDEN,),
    "model.layers.0.post_attention_layernorm": (HIDDEN,),
    "model.norm": (HIDDEN,),
    "lm_head": (VOCAB, HIDDEN),
}


def write_model(folder):
    shutil.copytree(FOLDER / "model", folder, dirs_exist_ok=True)
    weights = {f"{name}.weight": portable_weight(name, shape) for name, shape in SHAPES.items()}
    save_file(weights, folder / "model.safetensors")


def words(run, model, output):
    command, rows, flags = RUNS[run]
    paths = [model, FOLDER / f"{rows}.jsonl", "-o", output]
    return [command, *map(str, paths), "--device", "cpu", "--kv-tokens", "1024", *flags.split()]
