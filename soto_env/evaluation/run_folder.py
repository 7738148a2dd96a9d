"""The folder that an evaluation writes: results.jsonl, summary.json and images/."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from soto_env.errors import SotoError
from soto_env.evaluation.runner import Result, save_image

FORMAT_VERSION = 1
RESULTS = "results.jsonl"


def check_unused(folder: Path) -> None:
    """Refuse a folder that holds an earlier run."""
    if (folder / RESULTS).exists():
        raise SotoError(f"{folder} already holds results. Choose another folder, or remove it.")


def write_run(folder: Path, results: Iterable[Result], config: Mapping[str, Any]) -> dict[str, Any]:
    """Write each result as it arrives, then the summary, and return that."""
    started = time.perf_counter()
    lines = []
    settings: Mapping[str, Any] = {}
    for index, result in enumerate(results):
        image, verdict, settings = f"images/{index:05d}.png", result.verdict, result.answer.settings
        line = result.answer.to_json() | {
            "tag": result.tag,
            "correct": verdict.correct if verdict else None,
            "reason": verdict.reason if verdict else None,
            "image": image,
        }
        # The first line creates the file, so a run that fails before it leaves the folder free, and of two runs
        # that start on one folder only one goes on.
        with (folder / RESULTS).open("a" if index else "x", encoding="utf-8") as file:
            (folder / "images").mkdir(exist_ok=True)
            save_image(result.image, folder / image)
            file.write(json.dumps(line) + "\n")
        lines.append(line)
    summary = summarize(lines) | {"seconds": time.perf_counter() - started}
    stored = {"format_version": FORMAT_VERSION, **summary, "config": config, "settings": settings}
    (folder / "summary.json").write_text(json.dumps(stored, indent=2, default=str) + "\n", encoding="utf-8")
    return summary


def summarize(lines: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Average the lines of results.jsonl. Accuracy is over the tasks that were judged."""
    by_tag = defaultdict(list)
    for line in lines:
        if line["correct"] is not None:
            by_tag[line["tag"]].append(line["correct"])
    judged = [correct for marks in by_tag.values() for correct in marks]
    return {
        "prompts": len(lines),
        "score": fmean(line["score"] for line in lines),
        "accuracy": fmean(judged) if judged else None,
        "accuracy_by_tag": {tag: fmean(marks) for tag, marks in by_tag.items()},
        "spent": fmean(line["spent"] for line in lines),
    }
