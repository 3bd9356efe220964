from ddpipe.flows.site import SiteFlags
from ddpipe.recipe import Site


def test_every_setting_of_a_site_can_go_with_a_flow_run():
    assert set(SiteFlags.model_fields) == {*Site.model_fields, "mlflow_url"}


def test_a_worker_keeps_its_own_workspace_and_defaults_beside_a_shared_store(tmp_path, monkeypatch):
    sent = SiteFlags.of(Site.load(workspace=tmp_path / "laptop", store="s3://team/runs", nproc=2)).model_dump()
    for name, value in {"WORKSPACE": tmp_path / "gpu", "NPROC": 8, "ATTENTION": "flash2"}.items():
        monkeypatch.setenv(f"DDPIPE_{name}", str(value))
    assert SiteFlags(**sent).resolve() == Site(
        workspace=tmp_path / "gpu", store="s3://team/runs", nproc=2, attention="flash2"
    )


def test_a_workspace_that_is_the_store_beats_the_workers(site, monkeypatch):
    sent = SiteFlags.of(site)
    monkeypatch.setenv("DDPIPE_STORE", "s3://elsewhere/runs")
    assert sent.resolve().store == str(site.workspace)


def test_a_login_never_becomes_a_parameter(site):
    assert SiteFlags.of(site, "https://ann:sesame@mlflow.example/").mlflow_url == "https://mlflow.example/"
