"""Errors, and users' text in what is printed."""

import re


class UserError(Exception):
    """Something the user can mend. The message names the input, the cause and the remedy."""


def printable(text: str, lines: bool = True) -> str:
    """With the characters that steer a terminal, or turn the direction of writing, spelled out as in Python."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069" + ("]" if lines else r"\t\n]")
    return re.sub(controls, lambda found: ascii(found[0])[1:-1], text)
