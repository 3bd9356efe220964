"""Reports. Each is built once, as sections of text, a figure and a table, and shown as a
self-contained HTML page, as Markdown for Prefect, or in the terminal."""

from ddpipe.report.dashboard import experiment_report
from ddpipe.report.dataset import dataset_report
from ddpipe.report.page import Report
from ddpipe.report.plan import plan_report
from ddpipe.report.run import run_report

__all__ = ["Report", "dataset_report", "experiment_report", "plan_report", "run_report"]
