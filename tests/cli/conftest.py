import json

import pytest

from rollout.cli.main import main
from tests.tiny import tiny_tokenizer


@pytest.fixture(scope="session")
def folder(w0, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    w0.save_pretrained(path)
    tiny_tokenizer().save_pretrained(path)
    return path


@pytest.fixture
def command(folder, tmp_path, capsys):
    """Runs a command on some rows. Returns its exit status, the output's lines and its errors."""

    def run(name, rows, *flags, model=folder):
        source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        source.write_text("".join(f"{r if isinstance(r, str) else json.dumps(r)}\n" for r in rows))
        words = [name, model, source, "-o", output, "--device", "cpu", "--kv-tokens", 4096, *flags]
        status = main([str(each) for each in words])
        lines = output.read_text().splitlines() if output.exists() else []
        return status, [json.loads(each) for each in lines], capsys.readouterr().err

    return run
