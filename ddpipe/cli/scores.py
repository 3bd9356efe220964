"""An evaluation's scores, for a person."""

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType

from ddpipe.cli import output


def tables(scores: dict[str, Any]) -> Iterator[RenderableType]:
    def figures(result: dict[str, Any]) -> list[Any]:
        counts = [result.get(key, "") for key in ("examples", "shots", "truncated")]
        return [f"{100 * result['score']:.1f}", f"{100 * result['stderr']:.1f}", *counts]

    rows = []
    for name, result in scores["tasks"].items():
        rows.append([name, *figures(result)])
        for part in result.get("parts", []):
            if "gold_position" in part:
                rows.append([f"  gold at {part['gold_position']}", *figures(part)])
    rows += [[f"{name} (mean)", *figures(result)] for name, result in scores["means"].items()]
    if rows:
        yield output.table(["Task", "Score %", "Error", "Examples", "Shots", "Truncated"], rows)

    if probes := scores["tasks"].get("passkey", {}).get("parts"):
        grid: dict[int, dict[str, str]] = {}
        for part in probes:
            grid.setdefault(part["length"], {})[f"{part['depth']:.0%}"] = f"{100 * part['score']:.0f}"
        rows = [[length, *cells.values()] for length, cells in grid.items()]
        yield output.table(["Length", *grid[probes[0]["length"]]], rows, "Passkey % by depth")

    if held_out := scores.get("held_out"):
        rows = [
            [name, f"{sums['loss']:.4f}", f"{sums['bits_per_byte']:.4f}", sums["tokens"]]
            for name, sums in [*held_out["by_source"].items(), ("(all)", held_out)]
        ]
        yield output.table(["Source", "Loss", "Bits per byte", "Tokens"], rows, "Held-out documents")
        rows = [
            [f"{span['start']} to {span['end']}", f"{span['loss']:.4f}", span["tokens"]]
            for span in held_out["by_position"]
        ]
        yield output.table(["Position", "Loss", "Tokens"], rows)
