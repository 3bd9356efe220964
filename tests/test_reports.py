import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from ddpipe.jobs.pipeline import choose_run, plan_recipe, prepare
from ddpipe.recipe import override
from ddpipe.report import dataset_report, experiment_report
from ddpipe.report.cost import CostEstimate
from ddpipe.report.page import duration
from ddpipe.report.plan import plan_summary
from tests.helpers import ddpipe_json, jsonl, recipe_for, write
from tests.train.runs import small_recipe, train

HOSTILE = "<img src=x onerror=alert(1)>|[a](b) *$x$* {{ 7*7 }}"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_dataset_report_is_self_contained_and_file_names_stay_text(tmp_path, corpus, site):
    write(tmp_path / "_odd" / f"{HOSTILE}.jsonl", jsonl(["text " * 300, ""]))
    prepared = prepare(recipe_for(tmp_path / "_odd", corpus), site)
    report = dataset_report(site, prepared.tokenized.snapshot, prepared.layout, prepared.histogram)
    for page in Page(report.html), Page(MarkdownIt().enable("table").render(report.markdown)):
        assert HOSTILE in page.text
        assert f"{prepared.layout.buckets()[256]['tokens']:,}" in page.text
        assert [source[:22] for source in page.sources] == ["data:image/png;base64,"] * 2
        assert not page.tags & {"script", "a", "em"}


def test_the_planners_estimate_of_a_masked_baseline_is_close_to_the_real_layouts(corpus, site):
    recipe = recipe_for(corpus, layout__max_length=1024)
    cost = plan_summary(recipe, plan_recipe(recipe, site), site)["cost"]
    masked = plan_recipe(override(recipe, {"layout.kind": "concat", "layout.mask": True}), site)
    assert cost["concat-masked"]["context"] == pytest.approx(masked.average_context_length, rel=0.04)
    assert cost["concat"]["context"] == 511.5


def test_hours_follow_from_the_step_times_as_worked_out_by_hand(corpus, site):
    recipe = recipe_for(corpus, layout__min_length=128, schedule__mixture={128: 3, 256: 1}, schedule__steps=8)
    measured = {"device": "cpu", "ranks": 1, "seconds": {128: 600, 256: 1800}, "masked": 900}
    cost = replace(CostEstimate.of(recipe, plan_recipe(recipe, site), site), measured=measured).summary()["cost"]
    # Six steps of ten minutes and two of thirty; eight of thirty; eight of fifteen.
    assert [cost[name]["hours"] for name in ("plan", "concat", "concat-masked")] == pytest.approx([2, 4, 2])


@pytest.mark.slow
def test_calibration_gives_hours_between_those_of_the_fastest_and_the_slowest_step(recipe_file, site):
    result = ddpipe_json("plan", recipe_file, "--calibrate", "--workspace", site.workspace)
    seconds = result["calibration"]["seconds"]
    assert min(seconds.values()) < result["cost"]["plan"]["hours"] * 3600 / 12 < max(seconds.values())
    assert result["cost"]["concat"]["hours"] == pytest.approx(12 * seconds["256"] / 3600)


@pytest.mark.slow
def test_the_dashboard_and_run_pages_show_offline_in_a_browser(recipe_file, site):
    from playwright.sync_api import sync_playwright

    for seed in (0, 1):
        ddpipe_json("train", recipe_file, "--set", f"seed={seed}", "--workspace", site.workspace)
    pages = ddpipe_json("dashboard", "--workspace", site.workspace)
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page(offline=True)
        for path, titles in (
            (pages["report"], ["Runs", "Held-out loss", "Settings that differ"]),
            (
                next(iter(pages["runs"].values())),
                ["Loss by bucket", "Lengths over time", "Throughput", "Held-out loss", "Samples", "Ledger"],
            ),
        ):
            page.goto(Path(path).as_uri())
            assert page.locator("h2").all_inner_texts() == titles
            assert page.evaluate("document.images.length && [...document.images].every(image => image.naturalWidth)")


def test_the_dashboard_flags_losses_that_were_scored_on_different_text(corpus, site):
    def flagged(*sizes):
        recipes = [
            small_recipe(corpus, seed=seed, data__holdout=0.1, eval__held_out_tokens=size) for seed, size in sizes
        ]
        for recipe in recipes:
            train(recipe, site)
        return (
            "are of different texts" in experiment_report("test", [choose_run(one, site) for one in recipes], site).html
        )

    assert not flagged((0, 1024), (1, 1024))
    assert flagged((0, 1024), (2, 8192))


def test_times_that_stand_together_share_a_unit():
    assert [duration(seconds) for seconds in (90, 150, 5400)] == ["90.0 s", "2.5 min", "1.5 h"]
    assert [duration(seconds, 90) for seconds in (90, 150, 5400)] == ["90.0 s", "150.0 s", "5,400.0 s"]
