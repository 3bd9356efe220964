"""A run's page is drawn again exactly when it would come out differently."""

import pytest

from ddpipe.data.progress import silent
from ddpipe.jobs.pages import save_run_pages
from ddpipe.jobs.pipeline import choose_run
from ddpipe.report import page, run_report
from ddpipe.runs import metrics
from tests.helpers import recipe_for, write


def add_step(run, site, step):
    line = {"step": step, "length": 64, "loss": 8 - step, "seconds": 1, "tokens_per_s": 1024, "data_wait": 0}
    metrics.append(run.folder(site) / metrics.METRICS, line)


@pytest.fixture
def runs(corpus, site):
    runs = [choose_run(recipe_for(corpus, seed=seed), site) for seed in (0, 1)]
    add_step(runs[0], site, 0)
    return runs


def test_only_outdated_pages_are_written_and_all_are_as_if_drawn_anew(runs, site, monkeypatch):
    def written():
        def inodes():
            return {path.parent.name: path.stat().st_ino for path in site.workspace.glob("runs/*/report.html")}

        before, pages = inodes(), save_run_pages(runs, site, silent)
        assert [pages[run.name].read_text() for run in runs] == [run_report(run, site).html for run in runs]
        return [number for number, run in enumerate(runs) if inodes()[run.name] != before.get(run.name)]

    assert (written(), written()) == ([0, 1], [])
    add_step(runs[0], site, 1)
    assert written() == [0]
    write(runs[1].folder(site) / metrics.SAMPLES, '[{"prompt": "", "text": "A sample."}]')
    assert written() == [1]
    write(runs[1].folder(site) / "report.html", "edited")
    assert written() == [1]
    monkeypatch.setattr(page, "_code_id", lambda: "a later release")
    assert written() == [0, 1]


def test_workers_draw_the_same_pages(runs, site, monkeypatch):
    monkeypatch.setattr("ddpipe.jobs.pages._PAGES_PER_SECOND", 0.1)
    pages = save_run_pages(runs, site.model_copy(update={"workers": 1}), silent)
    assert [pages[run.name].read_text() for run in runs] == [run_report(run, site).html for run in runs]
    assert all(run_report(run, site).is_saved(pages[run.name]) for run in runs)
