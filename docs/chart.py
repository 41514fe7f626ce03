"""Draws the charts from speed.json: rates under the keys of `bench -o json`, and jobs' seconds."""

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
        value = f"{bar.value:,.0f}" if bar.value >= 100 else f"{bar.value:.3g}"
        colour = "#888" if bar.is_peer else "#2e7d32"
        parts += [
            f'<text x="12" y="{y + 15}">{bar.label}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length}" height="20" fill="{colour}"/>',
            f'<text x="{LEFT + length + 6}" y="{y + 15}">{value}</text>',
        ]
    return parts


def rate_of(row: dict[str, Any]) -> Bar:
    weights = "1-bit" if "Q1_0" in row["model_type"] else "ternary"
    return Bar(
        f"{weights}, {row.get('peer', 'bonsai-run')} --{row['engine']}",
        row["avg_ts"],
        "peer" in row,
    )


def draw(name: str, panels: dict[str, list[Bar]]) -> None:
    parts, top = [], 0
    for title, bars in panels.items():
        parts += panel(title, bars, top)
        top += HEADING + ROW * len(bars)
    size = f'width="700" height="{top + 8}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">'
    background = '<rect width="100%" height="100%" fill="white"/>'
    (HERE / name).write_text("\n".join([opening, background, *parts, "</svg>\n"]))


if __name__ == "__main__":
    data = json.loads((HERE / "speed.json").read_text())
    rates = [rate_of(row) for row in data["decoding"]]
    jobs = [Bar(job, seconds) for job, seconds in data["jobs"].items()]
    widths = [Bar(f"{row['n_parallel']} at once", row["avg_ts"]) for row in data["widths"]]
    draw(
        "speed.svg",
        {
            "27B on an H100, tg128, tokens a second": rates,
            "Ternary, seconds from start to exit": jobs,
        },
    )
    draw("widths.svg", {"27B ternary on an H100, tg128, tokens a second in all": widths})
