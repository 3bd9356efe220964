"""Both UIs in headless Chromium. Screenshots are left in the test's temporary folder."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.flows.stack import eventually, write_recipe
from tests.helpers import ddpipe_json

pytestmark = pytest.mark.slow

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def page():
    """Fails the test if a page asks for anything beyond this machine."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need Chromium"
    expect.set_options(timeout=180_000)
    outside = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(180_000)
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1[:/])"), lambda r: (outside.append(r.request.url), r.abort()))
        yield page
        browser.close()
    assert outside == []


def test_a_run_is_started_from_the_form_and_browsed_in_both_uis(up, page, tmp_path, corpus):
    def see(*texts, screenshot):
        for text in texts:
            expect(page.get_by_text(text).locator("visible=true").first).to_be_visible()
        page.screenshot(path=tmp_path / f"{screenshot}.png")

    recipe = write_recipe(tmp_path, "typed", corpus, schedule={"mixture": {64: 1, 256: 2}})
    deployment = ddpipe_json("deploy", recipe, "--workspace", up.workspace)["id"]
    page.goto(f"{up.prefect_url}/v2/deployments/deployment/{deployment}/run")
    see("The name of the runs, and of their experiment in MLflow.", "The parts of the corpus.", screenshot="form")
    page.locator("textarea").first.fill("browsed")
    page.get_by_label("Run Name").fill("browsed-by-me")
    [share] = [field for field in page.get_by_label("256 (Optional)").all() if field.input_value() == "2"]
    share.fill("3")
    page.screenshot(path=tmp_path / "mixture.png")
    page.get_by_role("button", name="Submit").click()
    page.wait_for_url(lambda url: not url.endswith("/run"))
    page.goto("about:blank")  # its animations would take a core from the training
    waiting = {"Scheduled", "Late", "Pending", "Submitting", "Running"}
    eventually(lambda: set(up.states("prepare", "browsed")) - waiting, 600)
    (prepare,), (train,) = (up.flow_runs(flow, "browsed") for flow in ("prepare", "train"))
    assert prepare["state_name"] == "Completed"
    assert prepare["parameters"]["recipe"]["schedule"]["mixture"] == {"64": 1, "256": 3}
    assert prepare["name"] == "browsed-by-me"

    page.goto(f"{up.prefect_url}/v2/runs/flow-run/{prepare['id']}?tab=Artifacts")
    see(re.compile(r"tokenize: \d+ of"), "buckets-browsed", "plan-browsed", "dataset-browsed", screenshot="prepare")
    artifacts = {item["key"]: item["id"] for item in up.artifacts(prepare)}
    page.goto(f"{up.prefect_url}/v2/artifacts/artifact/{artifacts['buckets-browsed']}")
    expect(page.get_by_role("cell", name="256", exact=True).first).to_be_visible()
    page.goto(f"{up.prefect_url}/v2/artifacts/artifact/{artifacts['dataset-browsed']}")
    page.wait_for_function("[...document.images].some(image => image.naturalWidth > 500)")
    see("Document lengths", screenshot="dataset")

    page.goto(f"{up.prefect_url}/v2/runs/flow-run/{train['id']}?tab=Artifacts")
    see("train: 12 of 12", screenshot="train")
    to_mlflow = page.get_by_role("link", name="Open this run in MLflow", exact=True).first.get_attribute("href")

    page.goto(up.mlflow_url)
    page.get_by_text("Model training", exact=True).first.click()  # once, as the manual says
    see("browsed", screenshot="experiments")
    page.get_by_role("link", name="browsed", exact=True).click()
    see(train["name"], screenshot="experiment")
    assert "/runs?" in page.url

    page.goto(to_mlflow)
    see("Finished", "ddpipe.dataset", "schedule.curriculum", screenshot="run")
    to_prefect = page.get_by_role("link", name="Open this run in Prefect").get_attribute("href")
    assert to_prefect == f"{up.prefect_url}/v2/runs/flow-run/{train['id']}"
    page.get_by_role("tab", name="Model metrics").click()
    see("loss_by_bucket", "held_out", screenshot="metrics")
    page.get_by_role("tab", name="System metrics").click()
    see("cpu_utilization_percentage", screenshot="system")
    page.get_by_role("tab", name="Artifacts").click()
    see("checkpoint", "figures", "recipe.yaml", screenshot="artifacts")
