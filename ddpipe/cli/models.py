"""Commands on trained models: `eval`, `sample` and `export`."""

import math
import os.path
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ddpipe import console
from ddpipe.cli import output
from ddpipe.cli.app import Json, command
from ddpipe.errors import UserError

if TYPE_CHECKING:
    from ddpipe.recipe import Site


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


class StoredPrecision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


@command("nproc", "micro_batch", name="eval")
def evaluate(
    site: "Site",
    model: Annotated[str, Argument(metavar="MODEL", help="A run, a checkpoint, a model's folder or a hub name.")],
    tasks: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="Tasks, groups such as `regular`, or JSON lines files. Default: held_out."),
    ] = None,
    data: Annotated[str | None, Option(metavar="DIR", help="Read task files here, offline.")] = None,
    shots: Annotated[
        int | None,
        Option(metavar="N", min=0, max=10**6, help="Solved examples before each question. Default: set by the task."),
    ] = None,
    limit: Annotated[
        int | None, Option(metavar="N", min=1, max=10**15, help="Score only each task's first N examples.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where to write the results. Default: evals/ in the workspace.")
    ] = None,
    run: Annotated[
        str | None, Option(metavar="NAME", help="The run whose held-out text is used. Default: the checkpoint's run.")
    ] = None,
    text: Annotated[str | None, Option(metavar="PATH", help="Documents to use instead of held-out text.")] = None,
    max_length: Annotated[
        int | None, Option(metavar="N", min=8, max=2**24, help="The context length. Default: the model's.")
    ] = None,
    rope_base: Annotated[
        float | None, Option(metavar="B", min=2, max=1e30, help="The RoPE base. Default: the model's.")
    ] = None,
    rope_scaling: Annotated[
        str | None,
        Option(metavar="SETTINGS", help="RoPE scaling, as model.rope_scaling: '{rope_type: yarn, factor: 4}'."),
    ] = None,
    dtype: Annotated[
        Precision | None, Option(help="Default: bfloat16 if the device has it and the model tolerates it.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Score a checkpoint or a Hugging Face model."""
    from ddpipe.jobs.scoring import evaluate_model
    from ddpipe.recipe.recipe import EvalSettings
    from ddpipe.report.scores import scores_report

    names = [name.strip() for item in tasks or ["held_out"] for name in _split(item) if name.strip()]
    if not names:
        raise UserError("--tasks is empty; give tasks, such as --tasks copa,piqa")
    if rope_base is not None and math.isnan(rope_base):
        raise UserError("--rope-base is not a number; give one such as 500000")
    settings = EvalSettings(tasks=names, data=data, shots=shots, limit=limit)
    options: dict[str, Any] = {"dtype": dtype and dtype.value, "max_length": max_length, "rope_base": rope_base}
    options["rope_scaling"] = None if rope_scaling is None else _scaling(rope_scaling)
    with console.progress() as progress:
        scores = evaluate_model(model, settings, site, out, run, text, progress, **options)
    if scores:
        tables = (output.table(part.header, part.rows, part.title) for part in scores_report(scores._asdict()).sections)
        output.print_result(as_json, output.json_of(scores), *tables, f"Saved in {scores.out}")


def _scaling(text: str) -> dict[str, Any]:
    import yaml

    from ddpipe.model.huggingface import checked_scaling

    with suppress(yaml.YAMLError, RecursionError, ValueError):
        if isinstance(scaling := yaml.safe_load(text), dict):
            checked_scaling(scaling, 1, "--rope-scaling")
            return scaling
    raise UserError(f"--rope-scaling {text}: give settings such as '{{rope_type: yarn, factor: 4}}'")


def _split(item: str) -> list[str]:
    """Splits a comma-separated list, unless it is the name of a file, which may contain a comma."""
    return [item] if os.path.isfile(item) else item.split(",")  # noqa: PTH113 (never raises for a long list)


@command()
def sample(
    site: "Site",
    model: Annotated[str, Argument(metavar="MODEL", help="A run, a checkpoint, a model's folder or a hub name.")],
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue, or with --chat the message.")] = "",
    chat: Annotated[bool, Option("--chat", help="Answer the prompt through the model's chat template.")] = False,
    system: Annotated[
        str | None, Option(metavar="TEXT", help="With --chat, the system message. Default: the template's.")
    ] = None,
    tokens: Annotated[int, Option(metavar="N", min=1, max=10**6, help="The most tokens to generate.")] = 100,
    temperature: Annotated[
        float, Option(metavar="T", min=0, max=100, help="The sampling temperature. 0 is greedy decoding.")
    ] = 0.8,
    seed: Annotated[int, Option(metavar="N", min=0, max=2**63 - 1, help="The random seed for sampling.")] = 0,
    as_json: Json = False,
) -> None:
    """Generate text with a model."""
    from ddpipe.jobs.chat import ask
    from ddpipe.jobs.evaluation import sample_model

    if math.isnan(temperature):
        raise UserError("--temperature is not a number; give one from 0 to 100")
    if chat and not prompt:
        raise UserError("--chat needs a message; give it as --prompt")
    if system is not None and not chat:
        raise UserError("--system is for a chat; add --chat")
    prompt = prompt.encode(errors="replace").decode()  # an argument may contain bytes that are not valid UTF-8
    if chat:
        system = system and system.encode(errors="replace").decode()
        text, stopped = ask(model, site, prompt, system, tokens, temperature, seed)
        output.print_result(as_json, {"prompt": prompt, "text": text, "stopped": stopped}, text)
        return
    text = sample_model(model, site, prompt, tokens, temperature, seed)
    output.print_result(as_json, {"prompt": prompt, "text": text}, prompt + text)


@command()
def export(
    site: "Site",
    checkpoint: Annotated[str, Argument(metavar="CHECKPOINT", help="A run, or a folder under its checkpoints/.")],
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder, or an earlier export.")],
    dtype: Annotated[
        StoredPrecision | None, Option(help="The precision of the weights. Default: the base model's, or float32.")
    ] = None,
    llama_cpp: Annotated[
        bool, Option("--llama-cpp", help="Write the tokenizer as llama.cpp's converter needs it.")
    ] = False,
    adapter: Annotated[
        bool, Option("--adapter", help="Write a LoRA run as a PEFT adapter, in float32 by default. Else it is merged.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a Hugging Face model folder."""
    from ddpipe.jobs.export import export_run

    written = export_run(checkpoint, folder, site, dtype.value if dtype else None, llama_cpp, adapter)
    output.print_result(as_json, written._asdict(), f"Wrote {written.path} ({written.architecture}, {written.dtype})")
