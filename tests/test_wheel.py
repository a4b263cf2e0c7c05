"""The wheel, installed with no extras in an environment that cannot see the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from rollout import Engine
from tests.installed import OPTIONS, PARAMS, PROMPTS
from tests.tiny import tiny_tokenizer, trace

ROOT = Path(__file__).parent.parent
LINKED = ("benchmarks", "engine", "kernels", "sampling", "weights")
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir")

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


def run(*words, cwd, text=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    ended = subprocess.run(
        words, cwd=cwd, env=environment, input=text, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def needed(requirements):
    """The running environment's distributions that pip would install for these."""
    found, waiting = {}, [(line, "") for line in requirements]
    while waiting:
        line, extra = waiting.pop()
        wanted = Requirement(line)
        if wanted.marker is None or wanted.marker.evaluate({"extra": extra}):
            for each in ("", *wanted.extras):
                if (wanted.name, each) not in found:
                    found[wanted.name, each] = distribution = metadata.distribution(wanted.name)
                    waiting += [(line, each) for line in distribution.requires or ()]
    return found.values()


@pytest.fixture(scope="module")
def tracked():
    names = run("git", "ls-files", "-z", cwd=ROOT).split("\0")[:-1]
    return [Path(name) for name in names if (ROOT / name).exists()]


@pytest.fixture(scope="module")
def wheel(tracked, tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for path in tracked:
        (copy / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, copy / path, follow_symlinks=False)
    output = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", "--no-index", "--no-deps", "--no-build-isolation", copy, cwd=output)
    shutil.rmtree(copy)
    (built,) = output.iterdir()
    return built


@pytest.fixture(scope="module")
def declared(wheel):
    (info,) = (each for each in zipfile.Path(wheel).iterdir() if each.name.endswith(".dist-info"))
    return metadata.PathDistribution(info)


@pytest.fixture(scope="module")
def home(wheel, declared, w0, w1, tmp_path_factory):
    """Its `env` has links to the declared dependencies alone, so an undeclared one is missing."""
    home = tmp_path_factory.mktemp("home")
    venv.create(home / "env", symlinks=True)
    into = ("--python", "env/bin/python")
    run(*PIP, *into, "install", "--no-index", "--no-deps", wheel, cwd=home)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home / "env"}))
    for distribution in needed(declared.requires):
        lines = distribution.read_text("RECORD").splitlines()
        for name in {line.split(",")[0].split("/")[0] for line in lines} - {"..", "__pycache__"}:
            if not (site / name).exists():  # Some share a folder.
                (site / name).symlink_to(distribution.locate_file(name))
    for name, model in (("w0", w0), ("w1", w1)):
        model.save_pretrained(home / name)
        tiny_tokenizer().save_pretrained(home / name)
    return home


@pytest.fixture(scope="module")
def seen(home):
    shutil.copy(ROOT / "tests/installed.py", home)
    return json.loads(run("env/bin/python", "installed.py", cwd=home))


@pytest.fixture(scope="module")
def samples(home):
    """What the checkout gives on each set of weights."""

    def sample(name):
        with Engine(home / name, **OPTIONS) as engine:
            return [list(each) for each in trace(engine.generate(PROMPTS, PARAMS))]

    return sample("w0"), sample("w1")


def test_it_holds_every_file_of_the_package_and_no_other(wheel, tracked):
    own = {path for path in tracked if path.parts[0] == "rollout" and path.name not in LINKED}
    linked = {"rollout" / path for path in tracked if path.parts[0] in LINKED}
    with zipfile.ZipFile(wheel) as archive:
        held = {Path(name) for name in archive.namelist() if ".dist-info/" not in name}
    assert held == own | linked


@pytest.mark.parametrize("ranks", ["one", "two"])
def test_it_generates_updates_and_scores(seen, samples, home, ranks):
    assert Path(seen["file"]).is_relative_to(home / "env")
    before, after = samples
    assert before != after
    scores = [logprobs for _, logprobs in after]
    assert seen[ranks] == {"before": before, "after": after, "scored": scores, "trained": scores}


def test_each_missing_extra_names_its_install_command(seen, declared):
    extras = set(declared.metadata.get_all("Provides-Extra")) - {"test", "lint"}
    assert seen["refusals"].keys() == extras
    for extra, said in seen["refusals"].items():
        assert f'pip install "rollout-engine[{extra}]"' in said


def test_the_command(home, samples):
    rows = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS)
    settings = OPTIONS | {"seed": PARAMS.seed, "max_tokens": PARAMS.max_tokens}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    words = ("env/bin/rollout", "generate", "w0", "-", "-n", str(PARAMS.n), *flags)
    lines = map(json.loads, run(*words, cwd=home, text=rows).splitlines())
    assert [[each["token_ids"], each["logprobs"]] for each in lines] == samples[0]
