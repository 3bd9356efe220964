"""The processes around the flows: Prefect's and MLflow's servers, and the workers.

`session` finds or starts them for a command. Each is a `ddpipe serve` or `ddpipe worker` process
that ends with its parent. The cpu worker also runs the `watchdog`.
"""
