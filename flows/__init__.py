"""The Prefect flows, which install as `ddpipe.flows`.

They call `ddpipe.jobs` for the work, and add what Prefect and MLflow need: tasks, retries, artifacts and metrics.

    prepare ("cpu" pool) -> train ("gpu" pool) -> evaluate (in train's process)

A flow run ends Failed when its input is invalid, and Crashed when a retry may help. Flows share nothing but the
store: a parent passes its child the name of a run. Stored deployments hold each flow's import path and parameter
names, so those must not change.
"""
