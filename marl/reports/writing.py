"""The report's files: one page that needs no others, and its figures and numbers."""

import base64
import csv
import io
import itertools
import math
import multiprocessing
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from marl import activity
from marl.devices.inventory import usable_cpus
from marl.errors import ConfigError
from marl.files import local_path, replacing
from marl.reports import figures, statistics
from marl.reports.reading import Run, Variant, find_runs, gather

VIDEO_TYPES = {".mp4": "video/mp4", ".gif": "image/gif"}
VIDEO_BYTES = 50 * 2**20  # in all
FILMS_A_RUN = 4  # of those that it made as it trained
LISTED_EVENTS, FIGURES_A_CORE = 200, 10
FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
Rows = Iterable[Sequence[object]]  # of a CSV file, its header first


def write_report(folders: Sequence[Path], out: Path) -> tuple[int, Path]:
    """Writes the page at `out`. Returns the number of runs, and the folder of PDFs and CSVs."""
    out = local_path(out)
    if out.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--out {out.name} must end in .html.")
    activity.begin("Reading the runs")
    runs = find_runs(folders)
    activity.begin("Drawing the figures")
    (variants, differing), keys = gather(runs), statistics.curve_keys(runs)
    curves = {key: list(filter(None, (statistics.curve(each, key) for each in variants))) for key in keys}
    scores = [score for variant in variants for score in statistics.scores(variant, keys)]
    splits = {each.label: split for each in variants if (split := figures.shares_of_time(each))}
    troubled = [run for run in runs if run.events]
    labels = [variant.label for variant in variants]
    drawn = _all_saved(
        {key: partial(figures.learning_curves, key, each, labels) for key, each in curves.items() if each}
    )
    others = {"time_split": figures.saved(partial(figures.time_split, splits))} if splits else {}
    if troubled:
        others["faults"] = figures.saved(partial(figures.timeline, troubled))
    events = [
        (run.name, round(steps), event.get("kind"), event.get("message"))
        for run in troubled
        for event, steps in zip(run.events, figures.steps_of_events(run), strict=True)
    ]
    files = {
        f"{_file_name(key, place)}.pdf": each["pdf"]
        for place, (key, each) in enumerate((drawn | others).items(), 1)
    }
    files["scores.csv"] = _csv(_score_rows(scores, variants))
    files["curves.csv"] = _csv(_curve_rows(curves))
    files["runs.csv"] = _csv(_run_rows(variants, keys))
    shares = [(label, *part) for label, split in splits.items() for part in split.items()]
    files["time_split.csv"] = _csv([("variant", "part", "share"), *shares])
    files["faults.csv"] = _csv([("run", "env_steps", "kind", "message"), *events])
    template = Path(__file__).with_name("page.html").read_text()
    page = jinja2.Template(template, autoescape=True).render(
        variants=variants,
        count=len(runs),
        differing=differing,
        scores=_score_tables(scores),
        curves={key: _inline(each["svg"], "image/svg+xml") for key, each in drawn.items()},
        others={key: _inline(each["svg"], "image/svg+xml") for key, each in others.items()},
        events=events[:LISTED_EVENTS],
        more_events=len(events) - LISTED_EVENTS,
        videos=list(_videos(runs)),
    )
    extras = out.with_name(f"{out.stem}-files")
    contents = {extras / name: content for name, content in files.items()}
    contents[out] = page.encode(errors="replace")
    try:
        extras.mkdir(parents=True, exist_ok=True)
        for path, content in contents.items():
            with replacing(path) as unfinished:
                unfinished.write_bytes(content)
        for stale in set(extras.glob("[0-9][0-9]-*.pdf")) - contents.keys():  # an earlier report's
            stale.unlink()
    except OSError as error:
        raise ConfigError(f"Cannot write {error.filename}: {error.strerror}.") from None
    return len(runs), extras


def _all_saved(drawings: Mapping[str, Callable[[], Figure]]) -> dict[str, dict[str, bytes]]:
    """Each figure as both files. Many are drawn on several cores."""
    if (workers := min(usable_cpus(), len(drawings) // FIGURES_A_CORE)) < 2:
        return {key: figures.saved(draw) for key, draw in drawings.items()}
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        return dict(zip(drawings, pool.map(figures.saved, drawings.values()), strict=True))


def _score_rows(scores: Sequence[statistics.Score], variants: Sequence[Variant]) -> Rows:
    doubts = {variant.label: " ".join(variant.doubts) for variant in variants}
    yield "variant", "source", "metric", "runs", "iqm", "low", "high", "caution"
    for score in scores:
        yield *score[:3], len(score.values), *map(float, score.estimate), doubts[score.variant]


def _curve_rows(curves: dict[str, list[statistics.Curve]]) -> Rows:
    yield "variant", "metric", "runs", "env_steps", "iqm", "low", "high"
    for key, of_variants in curves.items():
        for curve in of_variants:
            for steps, *point in zip(curve.env_steps, *curve.estimate, strict=True):
                yield curve.variant, key, curve.runs, int(steps), *map(float, point)


def _run_rows(variants: Sequence[Variant], keys: Sequence[str]) -> Rows:
    yield "variant", "run", "env_steps", "metric", "value"
    for variant in variants:
        for run, key in itertools.product(variant.runs, keys):
            for steps, value in run.series(key).T.tolist():
                yield variant.label, run.name, int(steps), key, value


def _score_tables(scores: Sequence[statistics.Score]) -> dict[str, dict[str, Any]]:
    """By source: its metrics, and each variant's cells."""
    tables: dict[str, dict[str, Any]] = {}
    for score in scores:
        table, (iqm, low, high) = tables.setdefault(score.source, {"metrics": {}, "rows": {}}), score.estimate
        table["metrics"][score.metric] = score.metric.removeprefix("metrics/")
        interval = f"{low:.4g} to {high:.4g}, {len(score.values)} runs" if len(score.values) > 1 else "1 run"
        table["rows"].setdefault(score.variant, {})[score.metric] = f"{iqm:.4g}", interval
    return tables


def _videos(runs: Sequence[Run]) -> Iterator[dict[str, object]]:
    room = VIDEO_BYTES
    for run in runs:
        filmed = sorted(run.path.glob("videos/step_*.mp4"), reverse=True)
        others = {*run.path.glob("*"), *run.path.glob("videos/*")} - set(filmed)
        # The latest first, in case there is no room for all, and then some that are evenly spaced.
        for file in [*filmed[:: math.ceil(len(filmed) / FILMS_A_RUN) or 1], *sorted(others)]:
            if (kind := VIDEO_TYPES.get(file.suffix.lower())) and file.is_file():
                size, source = file.stat().st_size, None
                if size <= room:
                    room -= size
                    source = _inline(file.read_bytes(), kind)
                name = f"{run.name}/{file.name}"
                yield {"name": name, "kind": kind, "source": source, "megabytes": size / 2**20}


def _inline(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _file_name(key: str, place: int) -> str:
    return f"{place:02d}-{re.sub(r'[^A-Za-z0-9_]+', '-', key)[:80]}"


def _csv(rows: Rows) -> bytes:
    """A CSV file's content, with a byte-order mark, by which spreadsheets know UTF-8."""

    def cell(value: object) -> object:
        if isinstance(value, str):  # a spreadsheet would run it as a formula
            return f"'{value}" if FORMULA.match(value) else value
        return "" if isinstance(value, float) and math.isnan(value) else value

    with io.TextIOWrapper(content := io.BytesIO(), "utf-8-sig", "replace", newline="") as file:
        csv.writer(file).writerows(map(cell, row) for row in rows)
        file.flush()
        return content.getvalue()
