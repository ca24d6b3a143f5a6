import base64
import csv
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from harness import marl_says

from marl.reports.statistics import estimate
from marl.runs.folder import RunFolder

NASTY = "=1+1 <script>alert(1)</script> $x^$ _é"


def write_run(path, lr, seed, final, steps=10, metric="error"):
    folder = RunFolder.create(
        {"algorithm": "ppo", "lr": lr, "seed": seed, "env_config": {"name": "same"}}, Path(path)
    )
    for step in range(1, steps + 1):
        row = {
            "env_steps": 100 * step,
            "time": step,
            "episode_return": final * step / 10 if step > 1 else None,
        }
        folder.metrics.append(row | {"metrics": {metric: 1}, "time_split": {"simulator": 3, "learner": 1}})
    folder.close()
    return folder.path


def table(name):
    with open(f"report-files/{name}.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_interquartile_mean_and_its_interval():
    iqm, low, high = estimate(np.array([1, 2, 3, 4, 5, 6, 7, 1000.0]))
    assert iqm == 4.5 and 1 < low < 4 and 5 < high < 1000
    assert estimate(np.array([2.0, 4])) == (3, 2, 4) and np.isnan(estimate(np.array([2.0])).low)


def test_seeds_are_gathered_and_every_part_is_there():
    for seed, final in enumerate([1, 2, 3, 100]):
        write_run(f"sweep/a{seed}", 0.1, seed, final)
    short, long = write_run("sweep/b0", 0.2, 0, 10, steps=5), write_run("more/b1", 0.2, 1, 20)
    (long / "evaluation.json").write_text(
        json.dumps({"episode_return": 21, "baselines": {"fixed": {"episode_return": 4}}})
    )
    (long / "film.mp4").write_bytes(b"a film")
    (short / "events.jsonl").write_text(
        json.dumps({"time": 2.5, "kind": "env_restart", "message": "It fell."}) + '\n{"torn'
    )
    write_run("sweep/broken", 0.3, 0, 1).joinpath("config.yaml").write_text("[")
    assert "covering 6 runs" in marl_says("report", "sweep", "more", long)
    scores = {
        (each["variant"], each["source"]): each
        for each in table("scores")
        if each["metric"] == "episode_return"
    }
    assert float(scores["lr=0.1", "end of training"]["iqm"]) == pytest.approx(2.5 * 0.95)
    assert [scores["lr=0.2", source]["iqm"] for source in ("final evaluation", "baseline fixed")] == [
        "21.0",
        "4.0",
    ]
    last = [
        each for each in table("curves") if (each["variant"], each["metric"]) == ("lr=0.2", "episode_return")
    ][-1]
    assert [float(last[key]) for key in ("env_steps", "iqm", "low", "high")] == [500, 7.5, 5, 10]
    assert table("faults") == [
        {"run": "sweep/b0", "env_steps": "250", "kind": "env_restart", "message": "It fell."}
    ]
    assert table("time_split")[0] == {"variant": "lr=0.1", "part": "simulator", "share": "0.75"}
    assert [each.read_bytes()[:4] for each in Path("report-files").glob("*.pdf")] == [b"%PDF"] * 4
    page = Path("report.html").read_text()
    assert "Its runs ended between 500 and 1,000 env steps" in scores["lr=0.2", "end of training"]["caution"]
    assert "<td>lr</td><td>0.1</td><td>0.2</td>" in page and "env_config.name" not in page
    assert base64.b64encode(b"a film").decode() in page and not re.search(r'(src|href)="(?!data:)', page)


def test_names_from_users_stay_text():
    name = NASTY.replace("/", "")
    run = write_run(name, 0.1, 0, 1, metric=f"../{NASTY}")
    (run / "events.jsonl").write_text(json.dumps({"time": 1, "kind": f"_{NASTY}", "message": NASTY}))
    marl_says("report", run)
    page = Path("report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    drawn = [
        ElementTree.fromstring(base64.b64decode(each))
        for each in re.findall(r'svg\+xml;base64,([^"]+)', page)
    ]
    texts = [text.text for figure in drawn for text in figure.iter("{http://www.w3.org/2000/svg}text")]
    assert f"{name} (1 run)" in texts and f"_{NASTY}" in texts
    assert table("scores")[0]["variant"] == f"'{name}" and table("faults")[0]["message"] == f"'{NASTY}"
    assert sorted(each.name for each in Path().iterdir()) == [name, "report-files", "report.html"]


def test_a_repeated_seed_is_pointed_out_and_old_figures_go():
    write_run("runs/a", 1, 0, 1)
    marl_says("report", "runs")
    Path("runs/b").symlink_to(write_run("elsewhere", 1.0, 0, 1, metric="other"))
    Path("report-files/07-gone.pdf").touch()
    marl_says("report", "runs")
    assert (
        "Seed 0 ran 2 times" in Path("report.html").read_text()
        and not Path("report-files/07-gone.pdf").exists()
    )


def test_a_folder_without_runs_is_refused():
    assert "holds no run" in marl_says("report", ".", status=2)
    assert "does not exist" in marl_says("report", "absent", status=2)


def test_a_score_that_is_not_a_number_is_not_trimmed_away():
    iqm, low, high = estimate(np.array([[1, 1], [2, 2], [3, 3], [np.nan, 9]]))
    assert np.isnan([iqm[0], low[0], high[0]]).all() and iqm[1] == 2.5
