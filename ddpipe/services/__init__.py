"""The processes that the flows need: a Prefect server, an MLflow server, and a worker for each work pool.

`session` finds or starts them for a command. Each is a `ddpipe serve` or `ddpipe worker` process that the
`supervisor` restarts if it dies, and that exits with its parent. The "cpu" worker also runs the `watchdog`.
"""
