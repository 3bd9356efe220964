"""The Prefect flows, which install as `ddpipe.flows`. They call `ddpipe.jobs` for the work, and add what
Prefect and MLflow need: tasks, retries, artifacts and metrics.

    prepare ("cpu" pool) -> train ("gpu" pool) -> evaluate (in train's process)

A flow run ends Failed when the user has something to mend, and Crashed when trying again may help.
Flows share nothing but the store: a parent hands its child the name of a run.
"""
