"""Secrets come from the environment, and stay out of everything that is logged or shown."""

import os
import re

_SECRET_NAME = re.compile(r"SECRET|PASSWORD|AUTH_STRING|WEBHOOK|(_TOKEN|_KEY|_KEY_ID)$")
_IN_ADDRESS = re.compile(r"(?<=://)[^/\s]+@")
_SHORTEST = 6  # hiding `1` or `true` would garble every message


def without_login(text: str) -> str:
    """Addresses without their `user:password@`."""
    return _IN_ADDRESS.sub("", text)


def redact(text: str) -> str:
    secrets = {value for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    secrets |= {value.partition(":")[2] for name, value in os.environ.items() if "AUTH_STRING" in name}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "***")
    return without_login(text)
