"""The tables of one evaluation's scores."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ddpipe.report.page import Report, Section


def scores_report(scores: Mapping[str, Any]) -> Report:
    facts = {"Model": scores["model"], "Precision": scores["dtype"], "Context length": scores["max_length"]}
    return Report("Scores", facts, list(_sections(scores)))


def _table(header: Sequence[str], rows: Sequence[Sequence[object]], title: str) -> Section:
    return Section(title, header=header, rows=rows)


def _sections(scores: Mapping[str, Any]) -> Iterator[Section]:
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
        yield _table(["Task", "Score %", "Error", "Examples", "Shots", "Truncated"], rows, "Tasks")

    if probes := scores["tasks"].get("passkey", {}).get("parts"):
        grid: dict[int, dict[str, str]] = {}
        for part in probes:
            grid.setdefault(part["length"], {})[f"{part['depth']:.0%}"] = f"{100 * part['score']:.0f}"
        rows = [[length, *cells.values()] for length, cells in grid.items()]
        yield _table(["Length", *grid[probes[0]["length"]]], rows, "Passkey % by depth")

    if probes := scores["tasks"].get("ruler", {}).get("parts"):
        cells: dict[str, dict[str, str]] = {}
        for part in probes:
            cell = f"{100 * part['score']:.0f} ({part['log_probability']:.1f} ± {part['log_probability_stderr']:.1f})"
            cells.setdefault(part["task"], {})[str(part["length"])] = cell
        rows = [[task, *by_length.values()] for task, by_length in cells.items()]
        yield _table(["Task", *cells[probes[0]["task"]]], rows, "RULER % (the answer's log-probability) by length")

    for name, label in (("context_gain", "Length"), ("copy", "Distance")):
        if scores.get(name):
            keys = "loss", "stderr", "gain", "gain_stderr"
            rows = [[n, *(f"{row[key]:.4f}" for key in keys)] for n, row in scores[name]["by_length"].items()]
            if "unseen" in scores[name]:  # gains are measured against it
                rows.insert(0, ["no copy", f"{scores[name]['unseen']:.4f}", "", "", ""])
            yield _table(
                [label, "Loss", "Error", "Gain", "Error"], rows, f"{name}, {scores[name]['documents']} documents"
            )

    def losses(sets: dict[str, Any]) -> list[list[Any]]:
        return [
            [name, f"{row['loss']:.4f}", f"{row['bits_per_byte']:.4f}", row["tokens"]] for name, row in sets.items()
        ]

    held_out = scores.get("held_out") or {}
    if sets := held_out.get("validation"):
        yield _table(["Set", "Loss", "Bits per byte", "Tokens"], losses(sets), "Validation sets")
    if "loss" in held_out:
        rows = losses(held_out["by_source"] | {"(all)": held_out})
        yield _table(["Source", "Loss", "Bits per byte", "Tokens"], rows, "Held-out documents")
        rows = [
            [f"{span['start']} to {span['end']}", f"{span['loss']:.4f}", span["tokens"]]
            for span in held_out["by_position"]
        ]
        yield _table(["Position", "Loss", "Tokens"], rows, "Loss by position")
