"""Findings as plain data: their order, their text, and the JSON file. Needs no torch."""

import json
import os
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

FORMAT = 1
# Likely root causes first. A kind of `diagnose` that is not listed comes with "detached".
KINDS = (
    "discarded",
    "reused",
    "leaked",
    "scaled",
    "stale",
    "clipping",
    "wrong_backward",
    "layout",
    "inplace",
    "nondifferentiable",
    "detached",
    "dead",
    "starved",
    "omitted",
    "unapplied",
    "drift",
    "frozen",
    "mode",
    "diverging",
    "nonfinite",
    "stalled",
    "growing",
)
Plain = Mapping[str, Any]
# In the remedy of a finding that only echoes another rank's.
SEE_OTHER_RANK = "see the finding of the rank that made it"


def priority(kind: str, step: int) -> tuple[int, int]:
    return KINDS.index(kind if kind in KINDS else "detached"), step


def is_accepted(finding: Plain, accept: Iterable[str]) -> bool:
    """By its kind, or by FILE:LINE."""
    place = f"/{Path(finding['filename'] or '').as_posix()}:{finding['lineno']}"
    ends = (f"/{entry.replace(os.sep, '/').removeprefix('./')}" for entry in accept)
    return finding["kind"] in accept or any(place.endswith(end) for end in ends)


def checked_acceptance(entry: str) -> str:
    if not isinstance(entry, str) or not (entry in KINDS or entry.rpartition(":")[2].isdigit()):
        raise ValueError(f"{entry!r} is neither FILE:LINE nor one of: {', '.join(sorted(KINDS))}")
    return entry


def describe(finding: Plain) -> str:
    rank = "" if finding["rank"] is None else f" on rank {finding['rank']}"
    where, names = "", list(finding["tensors"])
    if filename := finding["filename"]:
        on_disk = os.path.isfile(filename) and "ipykernel_" not in filename
        where = f"{os.path.basename(filename)}, " * on_disk + f"line {finding['lineno']}"
        where += f":  {finding['source']}" if finding["source"] else ""
    rows = {
        "where": where,
        "in": finding["library"] and f"{finding['library']}:  {finding['library_source']}",
        "why": finding["message"],
        "affects": ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4),
        "remedy": finding["remedy"],
        "saved": finding["saved"],
    }
    lines = [f"✗ {finding['kind']}, at step {finding['step']}{rank}"]
    return "\n".join(lines + [row(label, text) for label, text in rows.items() if text])


def row(label: str, text: str) -> str:
    whole = label in ("where", "in", "saved")
    lines = [text] if whole else textwrap.wrap(text, 62, break_on_hyphens=False)
    return "\n".join(f"  {'' if i else label:<8} {line}" for i, line in enumerate(lines))


def headline(result: Plain) -> str:
    count, steps, passes = len(result["findings"]), result["steps"], result["backward_passes"]
    scope = f"{steps} step{'s' * (steps != 1)}, {passes} backward pass{'es' * (passes != 1)}"
    if count:
        return f"✗ {count} finding{'s' * (count > 1)}   ({scope})"
    if not steps and not passes:
        return "? not checked   (no backward pass and no step was seen)"
    partly = any(note.startswith(("not checked", "checked in part")) for note in result["notes"])
    return f"✓ no fault found{' in what was checked' * partly}   ({scope})"


def summary(result: Plain) -> str:
    return "\n".join([headline(result), *(row("note", note) for note in result["notes"])])


def merged(parts: Iterable[Plain]) -> dict[str, Any]:
    """One result for several processes, with each fault once."""
    parts = list(parts)
    findings: dict[object, Plain] = {}
    every = [finding for part in parts for finding in part["findings"]]
    own = [finding for finding in every if SEE_OTHER_RANK not in finding.get("remedy", "")]
    if any(finding["kind"] == "nonfinite" for finding in own):
        every = own
    for finding in sorted(every, key=lambda item: priority(item["kind"], item["step"])):
        findings.setdefault((finding["kind"], finding["filename"], finding["lineno"]), finding)
    return {
        "format": FORMAT,
        "findings": list(findings.values()),
        "notes": list(dict.fromkeys(note for part in parts for note in part["notes"])),
        "steps": max((part["steps"] for part in parts), default=0),
        "backward_passes": max((part["backward_passes"] for part in parts), default=0),
    }


def write(path: Path, result: Plain) -> None:
    """A reader sees the old file or the new one, and never half of either."""
    text = json.dumps(result, indent=1) + "\n"
    if path.exists() and not path.is_file():  # such as /dev/stdout
        path.write_text(text, "utf-8")
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(text, "utf-8")
    os.replace(draft, path)


def read_all(paths: Iterable[Path]) -> list[Plain]:
    parts = []
    for path in paths:
        try:
            parts.append(json.loads(path.read_text("utf-8")))
        except (OSError, ValueError):
            continue  # that process has not begun
    return parts
