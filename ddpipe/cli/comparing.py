"""`compare`."""

from typing import TYPE_CHECKING, Annotated

import typer

from ddpipe.cli.app import DASK, TRAINER, Json, command
from ddpipe.cli.jobs import flow_services

if TYPE_CHECKING:
    from ddpipe.recipe import Recipe, Site


@command(*DASK, *TRAINER)
def compare(
    recipe: "Recipe",
    site: "Site",
    arms: Annotated[str, typer.Option(metavar="A,B", help="Default: the recipe's, or the five built-in arms.")] = "",
    seeds: Annotated[int | None, typer.Option(metavar="N", min=1, max=100, help="Default: 3.")] = None,
    as_json: Json = False,
) -> None:
    """Train decomposition and its baselines on equal tokens, and give a verdict."""
    from ddpipe.cli.output import emit, progress, shown
    from ddpipe.comparison import Comparison, arm_recipes
    from ddpipe.report.comparison import arm_summaries, comparison_report, load_arms
    from ddpipe.storage import Store

    names = list(arm_recipes(recipe, [name.strip() for name in arms.split(",") if name.strip()], seeds))
    with flow_services(site) as found, progress() as update:
        from ddpipe.flows.compare import DEPLOYMENT, LABEL
        from ddpipe.flows.follow import run_and_follow
        from ddpipe.flows.site import SiteFlags

        flags = SiteFlags.of(site, found.mlflow_for_flows).model_dump(mode="json", exclude_none=True)
        parameters = {"recipe": recipe.model_dump(mode="json"), "site": flags, "arms": names, "seeds": seeds}
        flow_run = run_and_follow(DEPLOYMENT, parameters, f"compare {recipe.name}", found.queue, update)

    comparison = Comparison.load(Store.of(site), str(flow_run.labels[LABEL]))
    results = load_arms(comparison, site)
    report = comparison_report(comparison, results)
    path = report.save(site.workspace / "reports" / f"{recipe.name}-comparison-{comparison.id}.html")
    result = {"report": path, "arms": arm_summaries(results), "verdict": report.sections[0].text}
    emit(as_json, result, *shown(report, "Verdict", "Results"), f"Report: {path}")
