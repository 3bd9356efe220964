"""Both UIs in headless Chromium. Screenshots are left in the test's temporary folder."""

import re
import shutil
from datetime import UTC, datetime, timedelta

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


def submit(page, name):
    page.get_by_label("Run Name").fill(name)
    page.get_by_role("button", name="Submit").click()
    page.wait_for_url(lambda url: not url.endswith("/run"))
    page.goto("about:blank")  # its animations would take a core from the flow


def ended(up, name):
    return eventually(lambda: [run for run in up.flow_runs("prepare", name) if run["end_time"]], 600)[0]


def without_empty_sections(recipe):
    return {key: value for key, value in recipe.items() if value != {}}


def test_a_run_is_started_from_the_form_and_browsed_in_both_uis(up, page, tmp_path, corpus):
    def see(*texts, screenshot):
        for text in texts:
            expect(page.get_by_text(text).locator("visible=true").first).to_be_visible()
        page.screenshot(path=tmp_path / f"{screenshot}.png")

    recipe = write_recipe(tmp_path, "typed", corpus, schedule={"mixture": {64: 1, 256: 2}})
    deployment = ddpipe_json("deploy", recipe, "--workspace", up.workspace)["id"]
    page.goto(f"{up.prefect_url}/v2/deployments/deployment/{deployment}/run")
    see("The name of the runs, and of their experiment in MLflow.", "The parts of the corpus.", screenshot="form")
    expect(page.get_by_text("Field (Optional)", exact=True)).to_have_count(0)
    page.locator("textarea").first.fill("browsed")
    [share] = [field for field in page.get_by_label("256 (Optional)").all() if field.input_value() == "2"]
    share.fill("3")
    page.screenshot(path=tmp_path / "mixture.png")
    submit(page, "Browsed-model")
    prepare, (train,) = ended(up, "Browsed-model"), up.flow_runs("train", "browsed")
    assert (prepare["name"], prepare["state_name"]) == ("Browsed-model", "Completed")
    expected = up.prefect(f"deployments/{deployment}", "GET")["parameters"]["recipe"] | {"name": "browsed"}
    expected["schedule"]["mixture"]["256"] = 3
    assert without_empty_sections(prepare["parameters"]["recipe"]) == expected  # the form added no default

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

    any_run = up.prefect("deployments/name/train/any-run", "GET")["id"]
    page.goto(f"{up.prefect_url}/v2/deployments/deployment/{any_run}/run")
    page.get_by_label("run", exact=True).fill(train["name"])
    submit(page, "Once-more")
    (again,) = eventually(lambda: [run for run in up.flow_runs("train", "Once-more") if run["end_time"]])
    assert again["state"]["message"] == f"Nothing was trained: {train['name']} had already finished its 12 steps."


def test_the_empty_form_sends_only_what_was_typed_and_a_mistake_is_explained(up, page):
    deployment = up.prefect("deployments/name/prepare/any-recipe", "GET")["id"]
    page.goto(f"{up.prefect_url}/v2/deployments/deployment/{deployment}/run")
    page.get_by_role("button", name="Add item").first.click()
    page.get_by_label("path", exact=True).fill("/corpus")
    page.get_by_label("min_length").fill("100")
    page.locator("div:has(> div > div > label:text-is('from_pretrained (Optional)')) textarea").fill("/model")
    submit(page, "mistaken")
    run = ended(up, "mistaken")
    assert run["state_name"] == "Failed"
    assert without_empty_sections(run["parameters"]["recipe"]) == {
        "data": {"sources": [{"path": "/corpus"}]},
        "layout": {"min_length": 100},
        "model": {"from_pretrained": "/model"},
    }
    page.goto(f"{up.prefect_url}/v2/runs/flow-run/{run['id']}")
    expect(page.get_by_text(re.compile(r"^recipe.layout.min_length: 100 is not .* use 64 or 128"))).to_be_visible()
    eventually(lambda: [line for line in up.logs(run) if line["message"].startswith("Finished in state Failed")])
    assert not [line for line in up.logs(run) if "Traceback" in line["message"]]


def test_a_schedule_from_the_ui_runs_the_deployed_recipe_beside_a_custom_run(up, page, tmp_path):
    """The corpus is missing, so that the runs end before any costly work."""
    recipe, where = write_recipe(tmp_path, "timed", tmp_path / "absent"), ("--workspace", up.workspace)
    deployment = ddpipe_json("deploy", recipe, "--cron", "0 2 29 2 *", *where)["id"]
    stored = up.prefect(f"deployments/{deployment}", "GET")["parameters"]
    custom = {"parameters": {"recipe": stored["recipe"] | {"name": "custom"}}, "state": {"type": "PAUSED"}}
    custom = up.prefect(f"deployments/{deployment}/create_flow_run", name="custom", **custom)

    def save():
        page.get_by_role("button", name="Save").click()
        expect(page.get_by_role("dialog")).to_have_count(0)

    def one_run_of_each_schedule():
        runs = up.prefect("flow_runs/filter", deployments={"id": {"any_": [deployment]}})
        runs = {run["created_by"]["id"]: run for run in runs if run["state_name"] == "Failed"}
        return len(runs) == 2 and list(runs.values())

    page.goto(f"{up.prefect_url}/v2/deployments/deployment/{deployment}")
    page.get_by_role("switch", name="toggle At 02:00").locator("xpath=following::button[1]").click()
    page.get_by_role("menuitem", name="Edit").click()
    page.get_by_label("seed (Optional)").fill("7")
    page.screenshot(path=tmp_path / "schedule.png")
    save()
    page.get_by_role("button", name="Schedule", exact=True).click()
    expect(page.get_by_label("seed (Optional)")).to_be_visible()
    save()
    page.goto("about:blank")
    (listed,) = (row for row in ddpipe_json("deployments", *where)["deployments"] if row["name"] == "timed")
    assert datetime.fromisoformat(listed["next"]) <= datetime.now(UTC) + timedelta(hours=1)  # the dialog's interval

    for schedule in up.prefect(f"deployments/{deployment}/schedules", "GET"):
        up.prefect(f"deployments/{deployment}/schedules/{schedule['id']}", "PATCH", schedule={"interval": 30})
    up.prefect(f"deployments/{deployment}", "PATCH", description="Prefect schedules a changed deployment at once.")
    runs = eventually(one_run_of_each_schedule)
    up.prefect(f"flow_runs/{custom['id']}", "DELETE")
    up.prefect(f"deployments/{deployment}", "DELETE")
    assert all(run["name"] == "timed" and str(tmp_path / "absent") in run["state"]["message"] for run in runs)
    recipes = sorted((without_empty_sections(run["parameters"]["recipe"]) for run in runs), key=len)
    assert recipes == [stored["recipe"], stored["recipe"] | {"seed": 7}]
