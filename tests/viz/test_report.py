import csv
import itertools
import json
import statistics
import time
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote

import matplotlib
import numpy as np
import pytest
import tomli_w
from matplotlib.figure import Figure
from PIL import Image

import marl
from marl.cli import main
from marl.runs.statistics import TOO_FEW
from marl.viz.charts import Series, curves
from marl.viz.report.comparison import comparison_page, grouped, standings
from marl.viz.report.record import Record
from tests.helpers import BRIEF, ON_MADDPG, ROOT, python, rows
from tests.stage import Stage

pytestmark = ON_MADDPG

GAME = "marl/rendezvous-v0"
REPORT = rows(ROOT / "tests/fixtures/format_1_mappo", "evaluations")[0]
NASTY = "\"><script>alert(1)</script><b a='&amp;"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]


def read(path):
    return Page(path.read_text())


@pytest.mark.charts
def test_a_report_has_its_parts_and_its_gifs_in_order_and_needs_no_network(train, tmp_path):
    run = train(GAME, **BRIEF | {"eval_every": 60}, gifs=True, gif_every=3, eval_gifs=True, gif_strip=False)
    folder = run.path.rename(tmp_path / "moved")
    page = read(folder / "report.html")
    assert {"Learning", "Evaluation", "Time", "Episodes", "Settings", f"{run.mean_return:.4g}"} <= set(page.texts)
    assert {"Return per agent", "Critic loss"} <= set(page.values("aria-label")) and len(page.values("d")) > 50
    sources = [folder / unquote(source) for source in page.values("src")]
    assert sorted(sources) == sorted(folder.glob("gifs/*")) and len(sources) == 9
    steps = [int(path.name.split("step_")[1][:9]) for path in sources]
    assert steps == sorted(steps) and "//" not in (folder / "report.html").read_text()


def test_the_report_is_refreshed_during_a_run(train, monkeypatch):
    seen = []

    class Reader(marl.Callback):
        def on_rollout_end(self, training, rollout):
            if training.steps == 100:
                seen.extend(read(training.path / "report.html").texts)

    monkeypatch.setattr("marl.training.callbacks.SECONDS_BETWEEN_REPORTS", 0)
    monkeypatch.setattr("marl.training.callbacks.SHARE_FOR_REPORTS", np.inf)
    train(GAME, **BRIEF, callbacks=[Reader()])
    assert "80" in seen and any("has not finished" in text for text in seen)


@pytest.mark.charts
def test_the_users_text_stays_text(train, tmp_path):
    def make(note):
        return Stage({NASTY: (0, 3, "truncated")})

    runs = [
        train(make, **BRIEF | {"eval_every": 60}, env_kwargs={"note": note}, out=tmp_path / f"<img src=x>#?{index}")
        for index, note in enumerate([NASTY, "<script>"])
    ]
    assert main(["report", *(str(run.path) for run in runs), "--out", str(tmp_path / "both.html")]) == 0
    single, both = read(runs[0].path / "report.html"), read(tmp_path / "both.html")
    for page in (single, both):
        assert not {"script", "img"} & {tag for tag, _ in page.tags} and "<img src=x>#?0" in page.texts
    assert NASTY in single.texts and all((tmp_path / unquote(link)).is_file() for link in both.values("href"))


@pytest.fixture
def forge(tmp_path):
    """A run folder with only what a comparison reads."""
    numbers = itertools.count()

    def run(score, info=None, **settings):
        (folder := tmp_path / f"run{next(numbers)}").mkdir()
        (folder / "config.toml").write_text(tomli_w.dumps(settings))
        report = REPORT | {
            "mean_return": score,
            "info": {name: {"mean": value / 2, "final": value} for name, value in (info or {}).items()},
        }
        (folder / "result.json").write_text(json.dumps(report | {"format_version": 2, "reports": [report]}))
        (folder / "metrics.jsonl").write_text("".join(f'{{"step": {n}, "return": {n * score}}}\n' for n in (1, 2)))
        return str(folder)

    return run


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_team_that_earns_more_and_crashes_more_is_shown_to_do_both(forge, tmp_path, monkeypatch):
    silent = [forge(score, {"crashes": score / 10}, rounds=0, seed=s) for s, score in enumerate([1, 2, 4, 5, 8])]
    talking = [
        forge(score, {"crashes": score}, rounds=1, seed=s, log_every=s) for s, score in enumerate([7, 20, 30, 40, 50])
    ]
    monkeypatch.chdir(tmp_path)
    assert main(["report", *silent, *talking, silent[0], "--export", "paper/figures"]) == 0
    texts = read(tmp_path / "comparison.html").texts
    # Of the 25 differences, the lowest are -1 and 2, the middle one is 26, and the highest are 48 and 49.
    row = ["5", "30", "7 to 50 (93%)", "+26", "2 to 48 (93%)", "higher"]
    assert texts[texts.index("rounds 1") + 1 :][:6] == row and "info crashes, final" in texts
    table = {(each["measure"], each["group"]): each for each in read_csv(tmp_path / "paper/figures/comparison.csv")}
    assert list(table["return", "rounds 1"].values())[2:] == [
        *("5", "29.4", str(statistics.stdev([7, 20, 30, 40, 50]))),
        *("30.0", "7.0", "50.0", "0.9375", "26.0", "2.0", "48.0", "0.9375", "higher"),
    ]
    final, mean = (table[f"info crashes, {kind}", "rounds 1"] for kind in ("final", "mean"))
    assert (final["median"], mean["median"], final["verdict"], len(table)) == ("30.0", "15.0", "higher", 6)
    runs = read_csv(tmp_path / "paper/figures/runs.csv")
    assert [(each["seed"], each["info crashes, final"]) for each in runs[4:6]] == [("4", "0.8"), ("0", "7")]
    assert " & ".join(["rounds 1", *row]).replace("%", r"\%") in (tmp_path / "paper/figures/comparison.tex").read_text()


def test_only_finished_runs_count_and_only_real_differences_make_groups(forge):
    def read_all(*runs):
        return [(each.group, each.by_seed) for each in standings(grouped([Record.read(Path(run)) for run in runs]))]

    cut_short = Path(forge(9, seed=1))
    (cut_short / "result.json").unlink()
    (cut_short / "evaluations.jsonl").write_text(json.dumps(REPORT) + "\n")
    assert read_all(forge(1, seed=0), cut_short) == [("all", {0: 1})]
    orders = forge(1, seed=0, env_kwargs={"a": 1, "b": 2}), forge(2, seed=1, env_kwargs={"b": 2, "a": 1})
    assert read_all(*orders) == [("all", {0: 1, 1: 2})]
    long_runs = [forge(1, seed=seed, minutes=minutes) for seed, minutes in enumerate([120.0, 120.1, 125.0])]
    assert read_all(*long_runs) == [("minutes 120", {0: 1, 1: 1}), ("minutes 125", {2: 1})]


@pytest.mark.slow
def test_a_notebooks_backend_that_is_not_installed_does_no_harm(forge, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    assert python("-m", "marl", "report", forge(1)).returncode == 0


def test_three_seeds_are_too_few_however_often_they_are_repeated(forge, tmp_path):
    runs = [forge(9 * rounds + seed, rounds=rounds, seed=seed) for rounds in (0, 1) for seed in (0, 1, 2, 0, 1, 2)]
    assert main(["report", *runs, forge(3, rounds=2, seed=0), "--out", str(tmp_path / "a.html")]) == 0
    texts = read(tmp_path / "a.html").texts
    assert texts[texts.index("rounds 1") + 1 :][:6] == ["3", "10", "9 to 11 (75%)", "+9", "7 to 11 (75%)", TOO_FEW]
    assert texts[texts.index("rounds 2") + 1 :][:4] == ["1", "3", "+2", TOO_FEW]


@pytest.mark.slow
@pytest.mark.charts
def test_exports_keep_the_users_text_as_text(forge, tmp_path):
    odd, name = r"=$\frac$ 5% a_b&{c}~^#", "../$x^$"
    runs = [forge(seed, {name: seed}, _note=note, seed=seed) for note in (odd, NASTY) for seed in range(3)]
    out, before = tmp_path / "out", set(tmp_path.iterdir())
    with matplotlib.rc_context({"text.usetex": True}):
        assert main(["report", *runs, "--out", str(out / "a.html"), "--export", str(out)]) == 0
        assert main(["report", runs[0], "--export", str(out / "one")]) == 0
    page = read(out / "a.html")
    assert "script" not in {tag for tag, _ in page.tags} and page.texts.count(f"info {name}, final") == 2
    figures = ["return", "seeds_return", "seeds_info_x_final", "seeds_info_x_mean"]
    files = [f"{each}.{kind}" for each in figures for kind in ("pdf", "png")]
    files += ["comparison.csv", "comparison.tex", "runs.csv", "runs.tex", "a.html", "one"]
    assert sorted(each.name for each in out.iterdir()) == sorted(files) and set(tmp_path.iterdir()) == before | {out}
    assert b"/FontFile2" in (out / "seeds_return.pdf").read_bytes() and Image.open(out / "return.png").width > 1000
    assert read_csv(out / "runs.csv")[0]["group"] == f"_note {odd}"
    assert read_csv(out / "one/settings.csv")[0] == {"name": "_note", "value": f"'{odd}"}  # or it would be a formula
    escaped = r"\_note =\$\textbackslash{}frac\$ 5\% a\_b\&\{c\}\textasciitilde{}\textasciicircum{}\#"
    assert escaped in (out / "comparison.tex").read_text()
    assert main(["report", runs[0], "--export", str(out / "a.html")]) == 2


def test_runs_that_have_logged_nothing_still_get_a_report(train, tmp_path):
    done, empty = train(GAME, **BRIEF).path, tmp_path / "empty"
    empty.mkdir()
    (empty / "config.toml").write_text((done / "config.toml").read_text().replace("rounds = 2", "rounds = 5"))
    assert main(["report", str(empty)]) == main(["report", str(empty), str(done), "--out", str(empty / "a.html")]) == 0
    assert "none yet" in read(empty / "a.html").texts
    assert main(["report", str(done), "--out", str(done / "config.toml")]) == 2


def drawn(chart):
    chart.draw(figure := Figure())
    return figure.axes[0]


def test_a_band_spans_the_seeds_and_its_line_is_their_median(forge, tmp_path):
    records = [Record.read(Path(forge(score, seed=seed))) for seed, score in [(0, 1), (1, 2), (2, 8), (2, 10)]]
    charts = {each.name: each for each in comparison_page(records, tmp_path).exports()}
    curve, seeds = drawn(charts["return"]), drawn(charts["seeds_return"])
    assert curve.lines[0].get_xydata().tolist() == [[1, 2], [2, 4]]
    assert set(map(tuple, curve.collections[0].get_paths()[0].vertices)) == {(1, 1), (1, 9), (2, 2), (2, 18)}
    assert seeds.lines[0].get_xdata().tolist() == [1, 2, 9] and seeds.patches[0].get_bbox().intervalx.tolist() == [1, 9]


@pytest.mark.charts
@pytest.mark.parametrize(("ys", "tick"), [([0, 0], "0"), ([1e30, 1e30], "1e+30"), ([-3e6, 3e6], "-2M")])
def test_a_flat_or_huge_series_gets_readable_ticks(ys, tick):
    (chart,) = curves("", "", [Series("", np.array([0.0, 5000]), np.array(ys, float))])
    assert {tick, "2k"} <= set(Page(chart.svg()).texts)


def test_refreshing_takes_a_hundredth_of_a_run_however_slow_it_is(train, monkeypatch):
    now, writes = [0.0], []

    class Minutes(marl.Callback):
        def on_rollout_end(self, training, rollout):
            now[0] += 60

    def write(folders, path):
        writes.append(now[0])
        now[0] += 1.5

    monkeypatch.setattr("marl.training.callbacks.write_report", write)
    for clock in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, clock, lambda: now[0])
    train(GAME, **BRIEF | {"steps": 160}, callbacks=[Minutes()])
    assert writes == [60, 241.5, 423]
