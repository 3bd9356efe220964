"""The manual, followed as a reader would.

A guide's `console` and `python` blocks are run in order, and a `yaml` block that begins with a file's name is saved as
that file. The commands in `sh` blocks need a download, a GPU or another machine, so they are only parsed.
"""

import itertools
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from ddpipe.cli import load_commands
from ddpipe.cli.output import REJECTED
from ddpipe.jobs.export import export_run
from ddpipe.jobs.runs import list_runs
from ddpipe.recipe import Site, load_recipe
from tests.chats import chat_tokenizer, random_chats, save_chats
from tests.conftest import ROOT
from tests.flows.stack import Background
from tests.helpers import ddpipe, jsonl, junk, write
from tests.train.runs import DEFAULTS, small_recipe, train

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]


def blocks(page):
    """Each block's language and text. A block may be indented, as in a list."""
    found = re.findall(r"^( *)```(\w*)\n(.*?)^\1```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, re.sub(f"(?m)^{indent}", "", text)) for indent, language, text in found]


def file_name(block):
    return (named := re.match(r"# (\w+\.yaml)", block)) and named[1]


def words_of(command):
    """Its words, and the file that its output goes to."""
    words = shlex.split(command, comments=True)
    return (words[:-2], words[-1]) if ">" in words else (words, None)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_recipes_load_commands_parse_and_links_lead_somewhere(page, tmp_path):
    known = typer.main.get_command(load_commands()).commands
    for name in ("recipe.yaml", "adapt.yaml"):  # which a reader has from `init`
        write(tmp_path / name, "data: {sources: [{path: corpus}]}")
    for language, text in blocks(page):
        if language == "yaml" and re.search("^(data|extends):", text, re.MULTILINE):
            assert load_recipe(write(tmp_path / (file_name(text) or "other.yaml"), text)).data.sources
        for command in re.findall(r"^(?:\$ )?ddpipe (.*)", text, re.MULTILINE):
            (name, *arguments), _ = words_of(command)
            known[name].make_context(name, arguments)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_recipe_reference_is_that_of_the_models():
    assert (
        runpy.run_path(str(ROOT / "infra" / "recipe_reference.py"))["page"]()
        == (ROOT / "docs" / "recipe.md").read_text()
    )


def test_the_tables_of_the_study_are_those_of_its_results():
    study = ROOT / "benchmarks" / "study"
    page = runpy.run_path(str(study / "report.py"))["page"]
    assert page(json.loads((study / "cpu.json").read_text())) == (DOCS / "study.md").read_text()


def test_every_command_and_flag_is_in_the_reference():
    rows = (DOCS / "commands.md").read_text().split("\n## ")[0].splitlines()
    shared = {"--json", "--set", *(f"--{name.replace('_', '-')}" for name in Site.model_fields)}
    for name, command in typer.main.get_command(load_commands()).commands.items():
        [row] = [row for row in rows if row.startswith("|") and f"`{name}`" in row.split("|")[1]]
        flags = {option.opts[0] for option in command.params if not getattr(option, "hidden", False)}
        assert {flag for flag in flags if flag.startswith("--")} - shared <= set(re.findall("`(.*?)`", row))


def test_the_branches_train_as_written(corpus, tmp_path, site):
    shutil.copytree(corpus, tmp_path / "corpus")
    for language, text in blocks(DOCS / "training.md"):
        if language == "yaml":
            train(load_recipe(write(tmp_path / (file_name(text) or "branch.yaml"), text)), site)
    trunk, *branches = list_runs(site)
    assert [(run["state"], run["parent"]) for run in branches] == [("finished", trunk["name"])] * 3
    assert [run["parent_step"] for run in branches] == [20, 40, 10]


class Reader:
    """Follows guides at a small size: with a tiny model in place of each download, few steps and one seed."""

    def __init__(self, site, python_env, model=None):
        self.site, self.python_env, self.model = site, python_env, model

    def follow(self, guide, then=""):
        """Returns what each command and script printed. `then` is run after the guide's Python."""
        printed = []
        for language, group in itertools.groupby(blocks(DOCS / guide), key=lambda block: block[0]):
            texts = [text for _, text in group]
            if language == "python":
                printed.append(self._python("\n".join([*texts, then])))
            elif language == "yaml":
                for text in texts:
                    write(Path(file_name(text)), text)
            elif language == "console":
                session = re.findall(r"^\$ (.*)\n(Error: )?", "".join(texts), re.MULTILINE)
                printed += [self._command(command, REJECTED if error else 0) for command, error in session]
        return printed

    def runs(self, name):
        return [run for run in list_runs(self.site) if run["name"].rpartition("-")[0] == name]

    def _smaller(self, text):
        text = re.sub(r"(HuggingFaceTB|EleutherAI)/[\w-]+", str(self.model), text)
        text = re.sub(r"--length (\d+)", lambda length: f"--length {int(length[1]) // 16}", text)
        return re.sub(r"--seeds \d+", "--seeds 1", re.sub(r"steps: \w+", "steps: 20", text))

    def _command(self, command, status):
        command = re.sub(r"\bRUN\b|\w+-[0-9a-f]{12}", lambda _: list_runs(self.site)[-1]["name"], command)
        (program, *arguments), output = words_of(self._smaller(command))
        if program != "ddpipe":
            return subprocess.check_output([program, *arguments], text=True)
        done = ddpipe(*arguments, env={"DDPIPE_WORKSPACE": str(self.site.workspace)})
        assert done.returncode == status, f"{command}: {done.stderr}"
        if output:
            write(Path(output), self._smaller(done.stdout))
        return done.stdout + done.stderr

    def _python(self, script):
        path = write(Path("script.py"), script)
        return subprocess.check_output([sys.executable, path], env=self.python_env, text=True)


@pytest.fixture(scope="module")
def reader(tmp_path_factory, corpus):
    """Has `ddpipe up` running, and a tiny instruct model."""
    folder = tmp_path_factory.mktemp("reader")
    other, site = Site(workspace=folder / "other"), Site(workspace=folder / "workspace")
    recipe = small_recipe(corpus, data__tokenizer=chat_tokenizer(folder / "tokenizer", "plain"), **DEFAULTS)
    export_run(str(train(recipe, other).checkpoint), folder / "model", other, None, False, False)
    with Background("up", "--json", "--workspace", site.workspace) as servers:
        yield Reader(site, os.environ | {"MLFLOW_TRACKING_URI": servers.first_line()["mlflow_url"]}, folder / "model")


@pytest.fixture
def files(corpus, tmp_path, monkeypatch):
    """A working folder with the files that the guides speak of."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(corpus, "corpus")
    save_chats(tmp_path / "chats.jsonl", random_chats(400, 60))
    write(tmp_path / "crawl.jsonl", jsonl(junk(600)))


@pytest.mark.slow
def test_the_guide_to_pre_training(reader, files):
    printed = reader.follow("pretrain.md")
    assert any("version 1, in MLflow's registry" in text for text in printed)
    assert Path("model/model.safetensors").exists()
    assert "GPU-hours" in printed[-1]


@pytest.mark.slow
def test_the_guide_to_adapting_and_extending(reader, files):
    printed = reader.follow("adapt.md")
    assert any("context beyond" in " ".join(text.split()) for text in printed)
    assert load_recipe(Path("extend.yaml")).model.context_length == 512
    assert [run["state"] for run in reader.runs("chat") + reader.runs("lora")] == ["finished"] * 2
    assert Path("adapter/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_the_guide_to_nightly_runs(reader, files):
    printed = reader.follow("nightly.md", then="open(f'{folder}/config.json').close()")
    [rejection] = [text for text in printed if "is rejected, since it is worse" in text]
    assert "crawl.jsonl" in rejection
    first, second = reader.runs("nightly")
    assert (second["parent"], second["state"]) == (first["name"], "finished")


NO_LEAK = """
batch = next(batch for batch in ddpipe.batches("recipe.yaml") if batch.position_ids is not None)
row = int((batch.position_ids == 0).sum(1).argmax())
second = int((batch.position_ids[row] == 0).nonzero()[1])
edited = batch.inputs.clone()
edited[row, :second] += 1
options = {"position_ids": batch.position_ids, "use_cache": False}
before, after = (model(input_ids=ids, **options).logits[row] for ids in (batch.inputs, edited))
assert torch.equal(before[second:], after[second:]) and not torch.equal(before[:second], after[:second])
"""


def test_the_guide_to_python(files, site, peers):
    [printed] = Reader(site, peers).follow("python.md", then=f"assert len(resumed) == 0\n{NO_LEAK}")
    losses = [float(loss) for loss in re.findall(r"^\d+ (\S+)$", printed, re.MULTILINE)]
    assert len(losses) == 20
    assert losses[-1] < losses[0] - 0.5
    assert Path("model/model.safetensors").exists() and Path("out/checkpoint-20").exists()


@pytest.mark.slow
def test_the_guide_to_comparing(reader, files):
    printed = reader.follow("comparing.md")
    assert any("Verdict" in text for text in printed)
    assert "short-long" in printed[-1]
