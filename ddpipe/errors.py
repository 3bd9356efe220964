"""The error for invalid input, and safe printing of users' text."""

import re


class UserError(Exception):
    """A problem that the user can fix. The message names the input, the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())


def printable(text: str, lines: bool = True) -> str:
    """Escapes, as Python would, the characters that control a terminal or change the direction of writing, and the
    surrogates that stand for a file name's undecodable bytes."""
    controls = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
    return re.sub(f"[{controls}]" if lines else rf"[{controls}\t\n]", lambda found: ascii(found[0])[1:-1], text)
