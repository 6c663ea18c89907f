"""Gives what an earlier release stored the keys that today's code reads. Nothing is taken away or changed."""

from typing import Any

Stored = dict[str, Any]


def upgraded(content: Stored) -> Stored:
    if "job" in content:
        return _record(content)
    if isinstance(content.get("models"), dict):
        return _with_caveats(content) | {"models": {role: _figures(each) for role, each in content["models"].items()}}
    return content


def _record(record: Stored) -> Stored:
    job, method = record["job"], record.get("method")
    implied = {
        "store": None,
        "trained_rows": _trained_rows(record),
        "exact": job == "train" or method == "retrain",
        "layers": (record.get("options") or {}).get("layers", 1.0),
        # Every forget and debias looked at validation rows.
        "selected_on_val": job in ("forget", "debias"),
        "fitted_on_val": False,
        "debiased": job == "debias",
    }
    history = [{"count": len(entry["images"]), "files": []} | entry for entry in record.get("history", [])]
    return implied | _with_caveats(record) | {"history": history}


def _trained_rows(record: Stored) -> int | None:
    counts = [point["count"] for point in record.get("curves", []) if (point["split"], point["epoch"]) == ("train", 1)]
    return sum(counts) or None


def _with_caveats(content: Stored) -> Stored:
    untyped = [{"kind": "untyped", "effect": "info", "text": text} for text in content.get("notes", [])]
    return content if "caveats" in content else content | {"caveats": untyped}


def _figures(figures: Stored) -> Stored:
    return figures | {"drops": figures["drops"] | figures["other_drops"]} if "other_drops" in figures else figures
