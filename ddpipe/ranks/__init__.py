"""Work on several devices at once, with one process for each.

launch      starts the ranks of a `Job` and hears from them, and how they are stopped; no torch
__main__    the other end: one rank's process
device      the device of one rank, and what it computes fastest
world       what a rank knows of the others, and how they talk
parallel    precision, sharding and recomputation, applied to a model from outside
rows        one row over several ranks
"""
