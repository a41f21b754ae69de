"""What two jobs too large to run here would cost, from the figures on the page."""

import re
from functools import partial

SLIDES, TILES = 9528, 7500
TILE_ENCODERS, WIDTH = 15, 16_640  # the benchmark paper's, and the sum of its 19 models' widths
FOLDS = 31 * 19 * 5
HOUR = 3600
TEXT = f"""## Projections

**These are not measurements.** Each multiplies a figure above, and assumes {TILES:,} tiles a slide, float16 vectors and
the hardware named there. Slow storage, a network and idle GPUs all add to them.

| job | part | projected | from |
| --- | --- | --- | --- |"""


def measured(sections: dict[str, str], name: str, work: str) -> float:
    """The first number of ours in the first row that starts with `work`."""
    found = re.search(rf"(?m)^\| {re.escape(work)}[^|]*\| ([\d,.]+)", sections[name])
    if not found:
        raise LookupError(f"The projections need a row {work!r} in the section {name}.")
    return float(found[1].replace(",", ""))


def projections(sections: dict[str, str]) -> str:
    figure = partial(measured, sections)
    reading = figure("peers", "256 µm, 40x")
    large, huge = (figure("encoders_gpu", f"{network}, compiled") for network in ("ViT-L/16", "ViT-H/14"))
    tiles, million, tenth = SLIDES * TILES, 1e6 * TILES, "100,000 slides x 2 models"
    jobs = {
        f"The benchmark paper's study: {SLIDES:,} slides": [
            ("reading the slides, once for all encoders", f"{tiles / reading / HOUR:,.0f} CPU hours", "256 µm at 40x"),
            (
                f"{TILE_ENCODERS} tile encoders",
                " to ".join(f"{TILE_ENCODERS * tiles / rate / HOUR:,.0f}" for rate in (large, huge)) + " H100 hours",
                "all as costly as ViT-L, or as ViT-H",
            ),
            ("the vectors of 19 models", f"{tiles * WIDTH * 2 / 1e12:.1f} TB", f"{WIDTH:,} values a tile"),
            (
                "training: 31 tasks x 19 models x 5 folds",
                f"{FOLDS * figure('training_gpu', 'loading, then') / HOUR:,.0f} H100 hours",
                "a fold of 32 epochs on 384 slides",
            ),
        ],
        "A million slides": [
            ("reading the slides", f"{million / reading / HOUR:,.0f} CPU hours", "256 µm at 40x"),
            ("each ViT-L encoder", f"{million / large / HOUR:,.0f} H100 hours", "ViT-L, compiled"),
            ("its vectors", f"{million * 1024 * 2 / 1e12:.0f} TB", "1,024 values a tile"),
            (
                "metadata of two models",
                f"{2e6 * figure('store', f'{tenth}: metadata') / 1e9:.1f} GB",
                "ten times 100,000 slides",
            ),
            *(
                (work, f"{10 * figure('store', f'{tenth}: {work}'):,.0f} s", "ten times 100,000 slides")
                for work in ("opening", "`tilebank status`", "publishing")
            ),
            (
                "a commit for each slide",
                f"""{1e6 / figure("s3", "the ledger's limit, a local disk") / HOUR:,.0f} hours""",
                "the ledger's limit on a disk",
            ),
        ],
    }
    rows = [
        f"| {'' if number else job} | {' | '.join(part)} |"
        for job, parts in jobs.items()
        for number, part in enumerate(parts)
    ]
    return "\n".join([TEXT, *rows])
