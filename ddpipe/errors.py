"""The error for invalid input, and safe printing of users' text."""

import re


class UserError(Exception):
    """A problem that the user can fix. The message names the input, the cause and the remedy."""


def printable(text: str, lines: bool = True) -> str:
    """Escapes, as Python would, the characters that control a terminal or change the direction of writing."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069" + ("]" if lines else r"\t\n]")
    return re.sub(controls, lambda found: ascii(found[0])[1:-1], text)
