"""Draws speed.svg from speed.json: rows of `bench -o json`, a peer's figures in the same keys, and jobs' seconds."""

import json
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).parent
LEFT, WIDTH, ROW, HEADING = 270, 370, 28, 40


class Bar(NamedTuple):
    label: str
    value: float
    is_peer: bool = False


def panel(title: str, bars: list[Bar], top: int) -> list[str]:
    longest = max(bar.value for bar in bars)
    parts = [f'<text x="12" y="{top + 24}" font-weight="bold">{title}</text>']
    for index, bar in enumerate(bars):
        y, length = top + HEADING + ROW * index, round(WIDTH * bar.value / longest)
        parts += [
            f'<text x="12" y="{y + 15}">{bar.label}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length}" height="20" fill="{"#888" if bar.is_peer else "#2e7d32"}"/>',
            f'<text x="{LEFT + length + 6}" y="{y + 15}">{bar.value:.3g}</text>',
        ]
    return parts


def rate_of(row: dict[str, Any]) -> Bar:
    weights = "1-bit" if "Q1_0" in row["model_type"] else "ternary"
    return Bar(f"{weights}, {row.get('peer', 'bonsai-run')} --{row['engine']}", row["avg_ts"], "peer" in row)


def draw(rows: list[dict[str, Any]]) -> str:
    rates = [rate_of(row) for row in rows if "job" not in row]
    jobs = [Bar(row["job"], row["seconds"]) for row in rows if "job" in row]
    height = 2 * HEADING + ROW * len(rows) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}" font-family="sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        *panel("27B on an H100, tg128, tokens a second", rates, 0),
        *panel("Whole jobs, ternary, seconds from start to exit", jobs, HEADING + ROW * len(rates)),
    ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (HERE / "speed.svg").write_text(draw(json.loads((HERE / "speed.json").read_text())))
