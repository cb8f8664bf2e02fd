"""Writes `report.html` from what a run directory holds."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tf_ssl.core import storage
from tf_ssl.data.spec import InputSpec, drawn_channels
from tf_ssl.report import outcome, page
from tf_ssl.report.wording import score_text
from tf_ssl.runs import directory, request
from tf_ssl.runs.config import LENGTHS, config_of


def keep_pictures(run_dir: Path, name: str, arrays: Mapping[str, np.ndarray]) -> None:
    (run_dir / "pictures").mkdir(exist_ok=True)
    with storage.replacing(run_dir / "pictures" / f"{name}.npz") as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


def write(run_dir: Path, summary: Mapping[str, Any]) -> None:
    config, evaluations = directory.read_config(run_dir) or {}, directory.read_evaluations(run_dir)
    lines, is_trained = [], "after" in summary
    if summary.get("inputs") and all(
        x["classifier"] != summary["classifier"] for x in evaluations.values() if "classifier" in x
    ):
        evaluations = {}  # this round of auto has no estimate, and earlier ones are not of it
    with storage.reading(log := run_dir / "metrics.jsonl"):
        if is_trained:
            first, *others = map(json.loads, log.read_bytes().splitlines())
            lines = [first, *others]
    comparisons = [result for result in evaluations.values() if "candidates" in result]
    shown, errors_of = _pictures(run_dir, "run"), "the run's own classifier"
    classes = summary.get("classes")
    if classified := [name for name, each in evaluations.items() if each["protocol"] != "fewshot"]:
        latest = classified[-1]
        classes = evaluations[latest].get("classes")
        shown = {name: each for name, each in shown.items() if name != "confusions"}
        shown, errors_of = shown | _pictures(run_dir, latest), f"the evaluation {latest}"
    skipped = [each for result in (summary, *evaluations.values()) for each in result["skipped"]]
    spec, students = InputSpec.pick(config), sorted(run_dir.glob("student-*"), key=os.path.getmtime)
    is_latest = students and students[-1].name.endswith(summary.get("classifier") or "")
    student = (is_latest and directory.read_summary(students[-1])) or {}
    content = page.render(
        shown,
        name=run_dir.resolve().name,
        config=config,
        noun=spec.noun,
        summary=summary,
        verdict=outcome.verdict_text(summary) if is_trained else summary["verdict"],
        remarks=outcome.remarks(summary) if is_trained else [],
        is_trained=is_trained,
        folder=str(run_dir),
        sizes=summary.get("sizes") or student.get("sizes"),
        drawn=[spec.channel_indices[i] + 1 for i in drawn_channels(spec.channel_count)]
        if spec.file_channels
        else [],
        score_text=score_text,
        scored_lines=[line for line in lines if line["kind"] == "evaluation"],
        train_lines=[line for line in lines if line["kind"] == "train"],
        evaluations=evaluations,
        comparison=comparisons[-1] if comparisons else None,
        errors_of=errors_of,
        classes=classes,
        skipped={each["path"]: each["reason"] for each in skipped},
        command=summary.get("command") or _command(config),
    )
    with storage.replacing(run_dir / "report.html") as file:
        file.write(content)


def _pictures(run_dir: Path, name: str) -> dict[str, np.ndarray]:
    path = run_dir / "pictures" / f"{name}.npz"
    if not path.exists():  # deleted, to share the run without its images
        return {}
    with storage.reading(path, "Put a whole copy back, or delete it."), np.load(path) as arrays:
        return dict(arrays)


def _command(stored: Mapping[str, Any]) -> str:
    """Gives the steps that the run took, since minutes would give others."""
    config, left_out = config_of(stored), ("run_dir", *LENGTHS)
    given = {name: value for name, value in stored["requested"].items() if name not in left_out}
    given |= (
        {"framing": "crop"}
        if stored["format_version"] == 1 and config.entry.family != "dense"
        else {}
    )
    length = {"steps": config.steps, "evaluations": config.evaluations}
    return request.command_for({"method": config.method, **given, **length})
