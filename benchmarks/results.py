"""Collects the comparisons in results.json, and draws them as results.svg."""

import json
import statistics
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

FOLDER = Path(__file__).parent
_ROW, _LEFT, _WIDTH = 18, 190, 380


def record(title: str, unit: str, runs: Mapping[str, Sequence[float]]) -> None:
    """Replaces the whole measure. A ratio is elasticd's median over the row's."""
    ours, rows = statistics.median(runs["elasticd"]), {}
    print(f"\n{title} ({unit})")
    for name, values in runs.items():
        median = statistics.median(values)
        row = {"median": median, "min": min(values), "max": max(values), "ratio": ours / median}
        rows[name] = {key: round(value, 4) for key, value in row.items()} | {"runs": len(values)}
        print(f"  {name:<26}" + "".join(f"{key} {value:<9.3f}" for key, value in row.items()))
    path = FOLDER / "results.json"
    measures = json.loads(path.read_text()) if path.exists() else {}
    measures[title] = {"unit": unit, "rows": rows}
    path.write_text(json.dumps(measures, indent=1) + "\n")
    (FOLDER / "results.svg").write_text(_chart(measures))


def _chart(measures: Mapping[str, dict]) -> str:
    parts, y = [], 0
    for title, measure in measures.items():
        y += 30
        parts.append(f'<text x="8" y="{y}" font-weight="bold">{escape(title)}</text>')
        scale = _WIDTH / max(row["max"] for row in measure["rows"].values())
        for name, row in measure["rows"].items():
            y += _ROW
            low, high = (round(_LEFT + scale * row[end]) for end in ("min", "max"))
            colour = "#2a9d6f" if name == "elasticd" else "#a6adba"
            parts.append(
                f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{escape(name)}</text>'
                f'<rect x="{_LEFT}" y="{y - 11}" width="{scale * row["median"]:.0f}" height="13" '
                f'fill="{colour}"/><path d="M{low} {y - 4}H{high}" stroke="#333"/>'
                f'<text x="{high + 6}" y="{y}">{row["median"]:.3g} {measure["unit"]}</text>'
            )
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{y + 14}" font-size="12"'
    head += ' font-family="sans-serif"><rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([head, *parts, "</svg>\n"])
