"""The manual, followed as a reader would."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest
import typer

from ddpipe.cli import load_commands
from ddpipe.jobs.runs import list_runs
from ddpipe.recipe import load_recipe
from tests.conftest import ROOT
from tests.flows.stack import Background
from tests.helpers import ddpipe, ddpipe_json, write
from tests.train.runs import small_recipe, train

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page, language="console"):
    lines = "".join(blocks(page, language)).replace("\\\n", " ").splitlines()
    return [
        shlex.split(line, comments=True)[1:]
        for line in (line.removeprefix("$ ") for line in lines)
        if line.startswith("ddpipe ")
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_recipes_load_commands_parse_and_links_lead_somewhere(page, tmp_path):
    for text in blocks(page, "yaml"):
        if re.search("^(data|extends):", text, re.MULTILINE):
            name = re.match(r"# (\w+\.yaml)", text)  # a later one may extend it
            assert load_recipe(write(tmp_path / (name[1] if name else "recipe.yaml"), text)).data.sources
    known = typer.main.get_command(load_commands()).commands
    for name, *arguments in commands(page) + commands(page, "sh"):
        known[name].make_context(name, arguments[: arguments.index(">")] if ">" in arguments else arguments)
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


def test_the_example_trains_a_transformers_model(recipe_file, peers):
    example, _signature, resuming = blocks(ROOT / "docs" / "own-trainer.md", "python")
    script = f"{example}\n{resuming}\nassert len(resumed) == 0\n{NO_LEAK}"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=recipe_file.parent, env=peers, text=True)
    losses = [float(line.split()[2]) for line in output.splitlines()]
    assert len(example.splitlines()) < 30
    assert len(losses) == 12
    assert losses[-1] < losses[0] - 0.5


# These need a download or another machine, or have a test of their own.
NOT_RUN = re.compile(r"^(demo|up|worker|serve)\b|openai-community|HuggingFaceTB|context-extension|regular|://")


@pytest.mark.slow
def test_the_commands_run(corpus, tmp_path, monkeypatch, site):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(corpus, "corpus")
    write(
        tmp_path / "quiz.jsonl",
        "".join(json.dumps({"context": f"{n} is", "continuation": "a number"}) + "\n" for n in range(9)),
    )
    order = ["README.md", "guide.md", "inputs.md", "planning.md", "training.md"]
    pages = sorted(PAGES, key=lambda page: [*order, page.name].index(page.name))
    written = list(dict.fromkeys(tuple(command) for page in pages for command in commands(page)))
    checkpoint = None
    with Background("up", "--json") as servers:
        servers.first_line()
        for command in (list(command) for command in written if not NOT_RUN.search(" ".join(command))):
            if "CHECKPOINT" in command:
                checkpoint = checkpoint or ddpipe_json("train", "recipe.yaml")["checkpoint"]
                command[command.index("CHECKPOINT")] = checkpoint
            if "--from" in command:  # in place of a download
                command[command.index("--from") + 1] = train(small_recipe(corpus), site).checkpoint
            if "--seeds" in command:
                command[command.index("--seeds") + 1] = "1"
            if command[0] == "undeploy":
                ddpipe_json("deploy", "recipe.yaml", "--name", command[1])
            done = ddpipe(*(command[:-2] if ">" in command else command))
            assert done.returncode == 0, f"{command}: {done.stderr}"
            if ">" in command:  # a short run will do
                write(tmp_path / command[-1], re.sub(r"steps: \w+", "steps: 20", done.stdout))
    assert checkpoint


def test_the_branches_train_as_written(corpus, tmp_path, site):
    shutil.copytree(corpus, tmp_path / "corpus")
    write(tmp_path / "books" / "a.txt", (corpus / "topics.jsonl").read_text().upper().replace("{", "")[:99_000])
    recipes = blocks(ROOT / "docs" / "branching.md", "yaml")
    for text in recipes:
        train(load_recipe(write(tmp_path / ("branch.yaml" if "extends" in text else "trunk.yaml"), text)), site)
    trunk, *branches = list_runs(site)
    assert [(run["state"], run["parent"]) for run in branches] == [("finished", trunk["name"])] * 4
    assert [run["parent_step"] for run in branches] == [40, 20, 40, 10]
