"""Formats numbers for readers: never with an exponent, and never as zero unless they are."""

import numpy as np

from ddpipe.errors import printable


def plain(number: float) -> str:
    """With all its digits, for a setting: 3e-05 as 0.00003."""
    return np.format_float_positional(number, 12, fractional=False, trim="-")


def rounded(number: float, decimals: int) -> str:
    """To `decimals` places, or to two significant digits if those places would show fewer."""
    if 0 < abs(number) < 10 ** (1 - decimals):
        return plain(float(f"{number:.2g}"))
    return f"{number:,.{decimals}f}"


def with_error(change: float, error: float | None, decimals: int = 3) -> str:
    """A signed change. Both numbers get more places if the error would otherwise show as zero."""
    if error is None:
        return f"{change:+.{decimals}f}"
    while error and not round(error, decimals):
        decimals += 1
    return f"{change:+.{decimals}f} ± {error:.{decimals}f}"


def cell(value: object) -> str:
    if isinstance(value, float):
        return rounded(value, 0 if abs(value) >= 1000 else 3)
    return "–" if value is None else f"{value:,}" if isinstance(value, int) else printable(str(value))


def percent(part: float, whole: float = 1) -> str:
    if not whole:
        return "–"
    share = part / whole
    return "< 0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def duration(seconds: float, shortest: float | None = None) -> str:
    """In the unit that suits `shortest`, if given, so that times that stand together share one."""
    if seconds < 1:
        return f"{rounded(1000 * seconds, 0)} ms" if seconds else "0 s"
    scale = seconds if shortest is None else shortest
    size, unit = (1, "s") if scale < 120 else (60, "min") if scale < 3600 else (3600, "h")
    return f"{rounded(seconds / size, 1)} {unit}"


def _scaled(number: float, units: list[str]) -> str:
    """To three significant digits. Each unit is a thousand of the one before."""
    number = float(f"{number:.3g}")
    power = sum(abs(number) >= 1000**power for power in range(1, len(units)))
    return plain(number / 1000**power) + units[power]


def short(number: float, _position: object = None) -> str:
    """1500000 as 1.5M."""
    return _scaled(number, ["", *"kMBT"])


def in_units(number: float, unit: str) -> str:
    """With an SI prefix: 1.5e15 FLOPs as 1.5 PFLOPs."""
    return _scaled(number, [f" {prefix}{unit}" for prefix in ("", *"kMGTPEZY")])


def binary(length: int) -> str:
    """A power of two in few characters: 4096 as 4Ki."""
    prefix, bits = divmod(length.bit_length() - 1, 10)
    return f"{2**bits}{['', 'Ki', 'Mi', 'Gi'][prefix]}"
