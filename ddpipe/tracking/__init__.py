"""Experiment tracking and the model registry. No other package imports MLflow.

The trainer only appends its metrics to files, and `relay` sends them to MLflow, so an outage cannot stall training.
"""

import os

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_MODEL_CATALOG_URI"] = ""
os.environ["MLFLOW_DISABLE_AGENT_HINT"] = "1"
os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
os.environ["MLFLOW_UV_AUTO_DETECT"] = "false"  # or the project files in the working folder are stored with each model
# By default a call to a dead server blocks for minutes. ddpipe's callers do their own retrying.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "60")
