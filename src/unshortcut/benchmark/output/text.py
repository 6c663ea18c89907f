"""A table of results.json as rows of plain text. The terminal uses this too, so it imports nothing heavy."""

from typing import Any

LEGEND = "Means ± the standard deviation over seeds. n/a is undefined, or has no finished seed."


def heading(results: dict[str, Any]) -> str:
    return f"Suite {results['suite']}" + (f", profile {results['profile']}" if results["profile"] else "")


def by_dataset(table: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    parts: dict[str, list[dict[str, Any]]] = {}
    for row in table["rows"]:
        parts.setdefault(row["dataset"], []).append(row)
    return parts


def grid(table: dict[str, Any], rows: list[dict[str, Any]]) -> list[list[str]]:
    """The header, then one line for each row."""
    columns = table["columns"]
    lines = [
        [row["row"], str(row["seeds"]), *(shown(row["values"][each["key"]], each["digits"]) for each in columns)]
        for row in rows
    ]
    return [["Method", "Seeds", *(column["title"] for column in columns)], *lines]


def directions(table: dict[str, Any]) -> str:
    titles: dict[str, list[str]] = {}
    for column in table["columns"]:
        titles.setdefault(column["better"], []).append(column["title"].removesuffix(", train"))
    return (
        "Better is " + "; ".join(f"{better} for {', '.join(dict.fromkeys(of))}" for better, of in titles.items()) + "."
    )


def shown(value: dict[str, Any], digits: int | None) -> str:
    if not value["seeds"]:
        return "n/a"
    if digits is None:
        counts = value["counts"]
        return next(iter(counts)) if len(counts) == 1 else ", ".join(f"{n} {word}" for word, n in counts.items())
    return " ± ".join(f"{value[key]:z.{digits}f}" for key in ("mean", "sd") if value[key] is not None)


def shortfalls(results: dict[str, Any]) -> list[str]:
    """Sentences on what the tables lack."""
    lines = [f"Skipped {name}: no manifest was given, or --only left it out." for name in results["skipped"]]
    for cell in results["cells"]:
        if cell["status"] == "failed":
            lines.append(f"Failed: {cell['dataset']}, seed {cell['seed']}, {cell['row']}. {cell['error']}")
    if pending := results["counts"]["pending"]:
        lines.append(f"{pending} of {len(results['cells'])} cells have not run yet.")
    return lines


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
