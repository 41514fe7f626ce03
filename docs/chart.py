"""Draws speed.svg from speed.json: rows of `bonsai-run bench -o json`, and a peer's figures in the same keys."""

import json
from pathlib import Path

HERE = Path(__file__).parent
LEFT, WIDTH, ROW = 270, 370, 28


def draw(rows: list[dict[str, str | float]]) -> str:
    fastest, height = max(float(row["avg_ts"]) for row in rows), ROW * len(rows) + 48
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}" font-family="sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="24" font-weight="bold">27B on an H100, tg128, tokens a second</text>',
    ]
    for index, row in enumerate(rows):
        top, rate = 40 + ROW * index, float(row["avg_ts"])
        length, colour = round(WIDTH * rate / fastest), "#888" if "peer" in row else "#2e7d32"
        weights = "1-bit" if "Q1_0" in str(row["model_type"]) else "ternary"
        parts += [
            f'<text x="12" y="{top + 15}">{weights}, {row.get("peer", "bonsai-run")} --{row["engine"]}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length}" height="20" fill="{colour}"/>',
            f'<text x="{LEFT + length + 6}" y="{top + 15}">{rate:.0f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (HERE / "speed.svg").write_text(draw(json.loads((HERE / "speed.json").read_text())))
