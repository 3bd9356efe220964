"""All that `ddpipe prepare` does: prepares a corpus, and reports on it."""

from pathlib import Path
from typing import Any, NamedTuple

from ddpipe.data.exclusions import Exclusions
from ddpipe.data.progress import Progress, silent
from ddpipe.jobs.pipeline import prepare
from ddpipe.recipe import Recipe, Site
from ddpipe.report import Report, dataset_report


class CorpusSummary(NamedTuple):
    """The fields of `ddpipe prepare --json`."""

    snapshot: str
    documents: int
    tokens: int
    rejected: dict[str, int]
    """The number of records that were not read, by reason."""
    rejected_list: Path | None
    left_out: list[str]
    """Files that are not data, or belong to a test split."""
    warnings: list[str]
    revisions: dict[str, str]
    duplicates: dict[str, Any]
    """Their `documents`, `tokens` and `share` of the corpus. The next three have the same, if their filter is on."""
    contaminated: dict[str, Any] | None
    near_duplicates: dict[str, Any] | None
    repetitive: dict[str, Any] | None
    units: dict[str, int]
    """The work units that were `built`, and those that were `reused`."""
    buckets: dict[int, dict[str, int]]
    """The `sequences` and `tokens` of each length."""
    report: Path


def prepare_and_report(recipe: Recipe, site: Site, progress: Progress = silent) -> tuple[CorpusSummary, Report]:
    prepared = prepare(recipe, site, progress)
    tokenized, snapshot, found = prepared.tokenized, prepared.tokenized.snapshot, prepared.contamination
    report = dataset_report(site, snapshot, *prepared[1:])

    def counted(excluded: Exclusions) -> dict[str, Any]:
        return {"documents": excluded.documents, "tokens": excluded.tokens, "share": excluded.tokens / snapshot.tokens}

    by_reason = {excluded.reason: counted(excluded) for excluded in prepared.filtering.exclusions}
    summary = CorpusSummary(
        snapshot=snapshot.id,
        documents=snapshot.documents,
        tokens=snapshot.tokens,
        rejected=tokenized.rejects.counts,
        rejected_list=tokenized.rejects_file,
        left_out=tokenized.rejects.files + tokenized.rejects.test_files,
        warnings=tokenized.rejects.warnings,
        revisions=snapshot.revisions,
        duplicates=counted(prepared.duplicates),
        contaminated=counted(found) | found.model_dump(include={"tasks", "matches"}) if found else None,
        near_duplicates=by_reason.get("near_duplicate"),
        repetitive=by_reason.get("repetitive"),
        units={"built": tokenized.built, "reused": tokenized.reused},
        buckets=prepared.layout.buckets(),
        report=report.save(site.workspace / "reports" / f"{recipe.name}-dataset.html"),
    )
    return summary, report
