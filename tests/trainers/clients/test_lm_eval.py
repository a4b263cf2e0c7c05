"""lm-eval scores through the server as it does with its own transformers back end."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

QUESTIONS = [
    {"question": f"What is {a} + {b}?", "choices": ["one", "four", "no", "ten"], "answer": a % 4}
    for a in range(4)
    for b in range(3)
]
TEXTS = [{"text": "A short line."}, {"text": "Longer than the model is allowed to see. " * 5}]
CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "question",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}
PERPLEXITY = {
    "output_type": "loglikelihood_rolling",
    "doc_to_text": "",
    "doc_to_target": "text",
    "metric_list": [{"metric": "byte_perplexity"}, {"metric": "bits_per_byte"}],
}
# transformers adds in another order than the engine. Both are float32.
ROUNDING = 1e-5


@pytest.fixture
def evaluate(url, folder, tmp_path):
    """Gives the metrics and each request's answer, by the server and then by transformers."""

    def evaluate(config, rows):
        (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        task = config | {"task": "own", "dataset_path": "json", "test_split": "test"}
        task["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)}
        server = {"model": "tiny", "base_url": f"{url}/v1/completions", "tokenizer": folder}
        # The API back end takes 2 from its length before it cuts a text into windows.
        for model, arguments in (
            ("local-completions", server | {"max_length": 66}),
            ("hf", {"pretrained": folder, "dtype": "float32", "max_length": 64}),
        ):
            found = lm_eval.simple_evaluate(
                model,
                arguments | {"add_bos_token": False},
                [dict(task)],
                batch_size=4,
                device="cpu",
                task_manager=TaskManager(include_defaults=False),
                bootstrap_iters=0,
            )
            metrics = [found["results"]["own"][f"{m['metric']},none"] for m in task["metric_list"]]
            yield (
                metrics,
                [each for row in found["samples"]["own"] for each in row["filtered_resps"]],
            )

    return evaluate


def test_multiple_choice(evaluate):
    (metrics, answers), (wanted_metrics, wanted) = evaluate(CHOICE, QUESTIONS)
    assert metrics == wanted_metrics
    assert len(answers) == 4 * len(QUESTIONS)
    assert [is_greedy for _, is_greedy in answers] == [is_greedy for _, is_greedy in wanted]
    assert [a for a, _ in answers] == pytest.approx([a for a, _ in wanted], rel=ROUNDING)


def test_perplexity(evaluate):
    (metrics, sums), (wanted_metrics, wanted_sums) = evaluate(PERPLEXITY, TEXTS)
    assert len(sums) == len(TEXTS)
    assert [*metrics, *sums] == pytest.approx([*wanted_metrics, *wanted_sums], rel=ROUNDING)
