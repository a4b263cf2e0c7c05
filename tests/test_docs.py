"""The README and docs/ agree with the code: examples run, commands parse and links resolve."""

import ast
import builtins
import importlib
import inspect
import json
import re
import shlex
import subprocess
import tomllib
from contextlib import ExitStack, suppress
from dataclasses import fields
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest
import torch

import rollout
from rollout import Engine, EnginePool, SamplingParams, WeightSender, train
from rollout.cli import main as cli
from rollout.engine.models import registry
from tests.engine.test_models import error_against
from tests.tiny import open_engine, tiny_model, tiny_tokenizer
from tests.train.test_gradients import ours, theirs, worst_error

ROOT = Path(__file__).parent.parent
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
HUB_ID = re.compile(r"\b(HuggingFaceTB|Qwen)/[\w.-]+")
NEEDS_MORE = re.compile(r"EnginePool|\bpool\.|tensor_parallel|\brank\b")  # Ray, or processes.
ON_ONE_CPU = {'"nccl"': '"gloo"', "0.0.0.0:5555": "127.0.0.1:*"}
SHORT = {"max_position_embeddings": 48}  # Ends the samples of an example that sets no limit.
ADDING = "## Adding a family"
PUBLIC = {name: getattr(rollout, name) for name in rollout.__all__}
INSTANCES = {
    "engine": Engine,
    "teacher": Engine,
    "head": train.DraftHead,
    "pool": EnginePool,
    "sender": WeightSender,
    "request": rollout.Request,
}
MODULES = {name: name for name in ("openai", "os", "ray", "torch")} | {"dist": "torch.distributed"}
UNRUN_NAMES = {"addresses", "group", "local_rank", "mesh", "rank"}
# The text names a method without its object, as in `wake()`.
METHODS = {
    name: method
    for owner in (rollout.Conversation, rollout.Request, WeightSender, Engine)
    for name, method in inspect.getmembers(owner, inspect.isfunction)
}
# The reader's own names, those of other libraries, and the internals that architecture.md cites.
UNCHECKED = {
    "learn",
    "model",
    "wake_up",
    "evaluate",
    "merge_adapter",
    "unmerge_adapter",
    "FineGrainedFP8Config",
    "named_parameters",
    "Scheduler",
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)


def blocks(language):
    """Each is named by its page and its line."""
    for path, text in PAGES.items():
        for match in FENCE.finditer(text):
            if match[1] == language:
                line = text.count("\n", 0, match.start()) + 1
                yield pytest.param(match[2], id=f"{path.name}:{line}")


def doc(name):
    return PAGES[ROOT / "docs" / name]


def spans(text):
    return [" ".join(each.split()) for each in re.findall(r"`([^`]+)`", FENCE.sub("", text))]


def rows(text, heading):
    """The cells of the tables whose first column has this heading."""
    tables = re.findall(rf"^\| {re.escape(heading)} \|.*\n.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [row[1:-1].split("|") for table in tables for row in table.splitlines()]


@pytest.fixture(autouse=True)
def on_this_cpu(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny_model(**SHORT).save_pretrained(path)
    tiny_tokenizer().save_pretrained(path)
    return str(path)


# Python


class Given:
    """What an example may take for granted. Each part is made only if the example names it."""

    steps = 2
    prompts = ("2 + 2 =", "Name a colour.")
    params = SamplingParams(n=2, max_tokens=4)
    secret = "sixteen characters or more"

    def __init__(self, source, folder, stack):
        self._source, self._folder, self._stack = source, folder, stack
        self.steps_taken = 0

    def supply(self, name):
        if name in MODULES:
            return importlib.import_module(MODULES[name])
        return PUBLIC[name] if name in PUBLIC else getattr(self, name)

    @property
    def base_model_folder(self):
        return self._folder

    @cached_property
    def tokenizer(self):
        return tiny_tokenizer()

    @cached_property
    def model(self):
        if "experts" in self._source:
            model = tiny_model(0, "mixtral", num_local_experts=4, **SHORT)
        else:
            model = tiny_model(**SHORT)
        if "load_adapter" in self._source:
            from peft import LoraConfig, get_peft_model

            model = get_peft_model(model, LoraConfig(target_modules="all-linear"))
        return model if "train.align" in self._source else train.align(model)

    @cached_property
    def engine(self):
        return self._stack.enter_context(open_engine(self.model, tokenizer=self.tokenizer))

    def optimise(self, logprobs, rollouts, reference=None):
        assert [each.tolist() for each in logprobs] == [r.logprobs for r in rollouts]
        if reference is not None:  # A new adapter changes nothing, and a trained one does.
            is_base = [s.logprobs for s in reference] == [r.logprobs for r in rollouts]
            assert is_base == (self.steps_taken == 0)
        trained = [each for each in self.model.parameters() if each.requires_grad]
        gradients = torch.autograd.grad(torch.cat(logprobs).mean(), trained)
        for parameter, gradient in zip(trained, gradients, strict=True):
            parameter.data += 0.1 * gradient
        self.steps_taken += 1

    def learn(self, model, rollouts):
        ids = [r.prompt_ids for r in rollouts], [r.token_ids for r in rollouts]
        self.optimise(train.logprob(model, *ids), rollouts)

    @staticmethod
    def multiply(a: int, b: int):
        """Multiplies.

        Args:
            a: One.
            b: Another.
        """

    def serve(self):
        from tests.server.serving import serving

        return self._stack.enter_context(serving(self.engine))


def taken_for_granted(tree):
    """The names that a block reads and never binds."""
    read, bound = set(), set(dir(builtins))
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            (read if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        elif isinstance(node, ast.alias):
            bound.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            bound |= {node.name, *(each.arg for each in node.args.args)}
    return read - bound


def meaning_of(name):
    """What a name stands for where a page calls it or takes an attribute of it."""
    if name in UNCHECKED:
        return None
    if name in MODULES:
        return importlib.import_module(MODULES[name])
    if name.endswith("Trainer"):
        return getattr(importlib.import_module("rollout.integrations.trl"), name).__init__
    known = METHODS | PUBLIC | INSTANCES | {"rollout": rollout}
    assert name in known, (
        f"{name} is no public name; if it is not meant as one, add it to UNCHECKED"
    )
    return known[name]


def resolve(node, given):
    """What a dotted name stands for, if the block does not itself define how it begins."""
    if isinstance(node, ast.Name):
        return meaning_of(node.id) if node.id in given else None
    if not isinstance(node, ast.Attribute) or (owner := resolve(node.value, given)) is None:
        return None
    if node.attr in getattr(owner, "__dataclass_fields__", ()):
        return None
    found = getattr(owner, node.attr)
    return found if callable(found) or inspect.ismodule(found) else None


def parameters(function):
    named = dict(inspect.signature(function).parameters)
    if function in (Engine, EnginePool):  # `__new__` takes anything, and a pool passes the rest on.
        named = parameters(Engine.__init__) | parameters(function.__init__)
        named = {name: each for name, each in named.items() if each.kind != each.VAR_KEYWORD}
    return {name: each for name, each in named.items() if name != "self"}


def check_names(tree):
    given = taken_for_granted(tree) | set(PUBLIC) | set(INSTANCES)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module == "rollout":
            assert {each.name for each in node.names} <= set(PUBLIC)
        elif isinstance(node, ast.Attribute):
            resolve(node, given)
        elif isinstance(node, ast.Call) and (function := resolve(node.func, given)):
            if getattr(node.func, "id", None) in INSTANCES:  # A module is called.
                function = function.forward
            known = parameters(function) if node.keywords else {}
            if not any(each.kind == each.VAR_KEYWORD for each in known.values()):
                assert {each.arg for each in node.keywords} - {None} <= set(known)


EXAMPLES = list(blocks("python"))


@pytest.mark.parametrize("source", [p for p in EXAMPLES if not NEEDS_MORE.search(*p.values)])
def test_an_example_runs(source, folder):
    with ExitStack() as stack:
        given = Given(source, folder, stack)
        if "openai." in source:
            source = source.replace("http://localhost:8000", str(given.serve().base_url))
        source = HUB_ID.sub("tiny" if "openai." in source else folder, source)
        for written, here in ON_ONE_CPU.items():
            source = source.replace(written, here)
        tree = ast.parse(source)
        names = {name: given.supply(name) for name in taken_for_granted(tree)}
        exec(compile(tree, "<example>", "exec"), names)
        if "engine" in names:
            stack.callback(names["engine"].close)
        check_results(names, given, source)


def test_the_family_that_the_manual_adds_matches_transformers(monkeypatch):
    source, row, variant = (each[2] for each in FENCE.finditer(doc("models.md").split(ADDING)[1]))
    ernie4_5 = ModuleType("ernie4_5")
    exec(source, vars(ernie4_5))
    ((family, settings),) = eval(f"{{{variant}}}").values()
    model = tiny_model(0, family, **settings)
    with pytest.raises(rollout.ModelError, match=ADDING.strip("# ")):
        open_engine(model)
    added = eval(f"{{{row}}}", {"ernie4_5": ernie4_5})
    monkeypatch.setattr(registry, "FAMILIES", registry.FAMILIES | added)
    with open_engine(model) as engine:
        assert error_against(model, engine, 100) < 1e-3
    exact = theirs(model)
    assert worst_error(ours(train.align(model)), exact) < 1e-3


def test_the_models_page_lists_every_model_type():
    listed = {name for row in rows(doc("models.md"), "`model_type`") for name in spans(row[0])}
    assert listed == {*registry.FAMILIES, *registry.MULTIMODAL}


def check_results(names, given, source):
    """What an example's usual names must hold at its end."""
    if "rollouts" in names:
        assert names["rollouts"]
        assert {r.finish_reason for r in names["rollouts"]} <= {"stop", "length"}
    if "loss_mask" in names:
        sampled = names["reply"].rollout.logprobs
        assert names["logprobs"][names["loss_mask"]].tolist() == sampled != []
    elif "logprobs" in names:
        assert [t.tolist() for t in names["logprobs"]] == [r.logprobs for r in names["rollouts"]]
    if "update_weights" in source or ".send(" in source:
        assert names["engine"].version == max(given.steps_taken, 1)
    if "optimise" in names:
        assert given.steps_taken == given.steps
    if "address" in names:
        assert re.fullmatch(r"tcp://127\.0\.0\.1:\d+", names["address"])
    if "speculation=" in source and "with Engine" not in source:
        (drawn,) = names["engine"].generate([[5]], SamplingParams(max_tokens=4, ignore_eos=True))
        assert len(drawn.token_ids) == 4
    if "GRPOTrainer" in names:
        assert "engine_options" in parameters(names["GRPOTrainer"].__init__)
    if "openai." in source:
        assert {len(c.token_ids) - len(c.logprobs.content) for c in names["reply"].choices} == {0}


@pytest.mark.parametrize("source", [p for p in EXAMPLES if NEEDS_MORE.search(*p.values)])
def test_an_example_for_ray_or_several_processes_uses_the_real_api(source):
    tree = ast.parse(source)
    compile(tree, "<example>", "exec")
    known = {*dir(Given), *PUBLIC, *INSTANCES, *MODULES, *UNRUN_NAMES}
    assert taken_for_granted(tree) <= known
    check_names(tree)


@pytest.mark.parametrize(
    "source",
    [
        "EnginePool(m, replica=2)",
        "Engine(m, tp=2)",
        "pool.wake_up()",
        "from rollout import LLM",
        "LLM(m)",
        "llm.generate(prompts)",
        "suspend()",
        "sleep(depth=2)",
    ],
)
def test_a_wrong_name_or_keyword_is_noticed(source):
    with pytest.raises((AssertionError, AttributeError)):
        check_names(ast.parse(source))


@each_page
def test_calls_in_the_text_use_the_real_api(page):
    for span in spans(PAGES[page]):
        if re.match(r"\w+(\.\w+)*\(|(engine|pool|train|Rollout|Score|Batch)\.\w+$", span):
            check_names(ast.parse(span.replace(", *,", ",")))


# Reference tables


@pytest.mark.parametrize(
    ("page", "heading", "function"),
    [
        ("api.md", "Option", Engine),
        ("pool.md", "Option", EnginePool),
        ("sampling.md", "Field", SamplingParams),
        ("weights.md", "`WeightSender` option", WeightSender),
    ],
)
def test_a_table_has_every_option_with_its_default(page, heading, function):
    known, listed = parameters(function), set()
    for names, default, *_ in (row for row in rows(doc(page), heading) if len(row) == 3):
        names = spans(names)
        listed.update(names)
        with suppress(SyntaxError, ValueError):  # Some defaults are given in words.
            values = ast.literal_eval(f"[{default.replace('`', '')}]")
            if values:
                values *= len(names) // len(values)
                assert [known[name].default for name in names] == values
    elsewhere = {"addresses", *(parameters(Engine) if function is EnginePool else ())}
    assert set(known) - elsewhere <= listed <= set(known)


def test_the_api_page_names_everything_public(folder):
    results = rollout.Rollout, rollout.Score, rollout.Delta, rollout.Batch
    names = {*PUBLIC, *(each.name for kind in results for each in fields(kind))}
    names |= {name for name in dir(Engine) if not name.startswith("_")}
    with open_engine(folder) as engine:
        names |= set(engine.stats())
    assert names - set(re.findall(r"\w+", " ".join(spans(doc("api.md"))))) == set()


def test_the_migration_tables_lead_to_real_names():
    calls = Engine, Engine.generate, EnginePool, SamplingParams
    known = {name for each in calls for name in parameters(each)} | set(PUBLIC)
    known |= {each.name for each in fields(rollout.Rollout)}
    ours = [span for row in rows(doc("migrating.md"), "vLLM") for span in spans(row[-1])]
    names = {match[1] for span in ours if (match := re.match(r"(\w+)(=|$)", span))}
    assert len(names) > 20
    assert names - known == set()


# Commands


def commands(text):
    lines = [line for match in FENCE.finditer(text) for line in match[2].splitlines()]
    return [line.partition("  #")[0] for line in lines] + spans(text)


@each_page
def test_command_lines_parse(page, monkeypatch):
    for module in cli._COMMANDS.values():
        monkeypatch.setattr(module, "run", lambda arguments: 0)
    for line in commands(PAGES[page]):
        line = re.sub(r"make bench ARGS='(.*)'", r"rollout bench \1", line)
        if match := re.match(r"(?:\w+=\S+ )*(?:\S*python -m )?rollout ([a-z].*)", line):
            name, *rest = shlex.split(re.sub(r"\[(-.*?)\]", r"\1", match[1]))
            assert name in cli._COMMANDS
            assert not rest or cli.main([name, *rest]) == 0


def test_the_flags_that_are_named_exist(capsys):
    for name in cli._COMMANDS:
        with pytest.raises(SystemExit):
            cli.main([name, "--help"])
    known = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    text = doc("api.md") + doc("cli.md") + doc("server.md")
    named = {span.split()[0] for span in spans(text) if span.startswith("--")}
    assert named
    assert named - known == set()


@each_page
def test_targets_modules_and_extras_exist(page):
    text = "\n".join(commands(PAGES[page]))
    targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"^make (\w+)", text, re.MULTILINE)) <= set(targets)
    ours = re.findall(r"python -m (?!verl)([\w.]+)", text)
    assert [name for name in ours if not find_spec(name)] == []
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.findall(r"pip install \S*\[(.*?)\]", text)
    extras += re.findall(r"extra\s`(\w+)`", PAGES[page])
    extras += [name for row in rows(PAGES[page], "Extra") for name in spans(row[0])]
    assert {n for each in extras for n in each.split(",")} <= set(project["optional-dependencies"])


def test_the_command_line_example_scores_its_samples_alike(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for line in HUB_ID.sub(folder, FENCE.search(doc("cli.md"))[2]).splitlines():
        if line.startswith("rollout "):
            assert cli.main(shlex.split(line)[1:]) == 0
        else:
            subprocess.run(line, shell=True, check=True)
    scores = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert len(scores) == 4
    assert [row["logprobs"] for row in scores] == [row["input_logprobs"] for row in scores]


def test_the_curl_example_is_answered(folder):
    (line,) = [each for each in commands(doc("server.md")) if each.startswith("curl ")]
    _, url, flag, body = shlex.split(line)
    assert flag == "-d"
    as_curl = {"Content-Type": "application/x-www-form-urlencoded"}
    with ExitStack() as stack:
        http = Given("", folder, stack).serve()
        reply = http.post(url.removeprefix("localhost:8000"), content=body, headers=as_curl).json()
    assert len(reply["meta_info"]["output_token_logprobs"]) == len(reply["output_ids"]) > 0


# Links


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def links(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", PAGES[page]))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in found]


@each_page
def test_links_resolve(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path)


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert {path.resolve() for path in others} <= {path for path, _ in links(readme)}
