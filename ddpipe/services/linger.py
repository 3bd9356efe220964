"""Runs `container_entrypoint`. Kubernetes work pools that users have stored name this module in their command."""

import sys

from ddpipe.services.container_entrypoint import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
