"""The Python API, which `ddpipe` exports."""
