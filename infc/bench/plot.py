"""A sweep as a picture: latency against throughput."""

from pathlib import Path

from matplotlib.figure import Figure

from infc.bench.metrics import BenchMetrics
from infc.utils.paths import writing_to

_PANELS = {
    "Time to first token, ms": {"median": "first_token_ms_median", "p99": "first_token_ms_p99"},
    "Time between tokens, ms": {"median request": "token_ms_median", "p99 gap": "gap_ms_p99"},
}


def plot_sweep(sweep: list[BenchMetrics], title: str, file: Path) -> None:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (label, curves) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
        for name, field in curves.items():
            known = [each for each in sweep if getattr(each, field) is not None]
            points = [(each.output_tokens_per_second, getattr(each, field)) for each in known]
            axes.plot([x for x, _ in points], [y for _, y in points], "o-", label=name)
            for each, point in zip(known, points, strict=True):
                axes.annotate(str(each.concurrency), point, (-4, 6), textcoords="offset points", fontsize=8)
        axes.set(xlabel="Output tokens per second (points show the concurrency)", ylabel=label)
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        axes.legend()
    with writing_to(file):
        figure.savefig(file, dpi=120)
