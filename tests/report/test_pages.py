import csv
import random
import re
from html.parser import HTMLParser

import pytest

from report.examples import run_folder
from shardtrain.report.chart import Series, chart, thinned
from shardtrain.report.page import write_run_page
from shardtrain.report.sweep import SweepJob, report_sweep


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def lines(self):
        drawn = (attributes["points"].split() for tag, attributes in self.tags if tag == "polyline")
        return [[tuple(map(float, point.split(","))) for point in points] for points in drawn]


def steps(losses):
    return [{"step": step, "loss": loss, "skipped": False} for step, loss in enumerate(losses, 1)]


def test_a_run_page_draws_the_steps_that_counted(tmp_path):
    lines = steps([4.0, 3.0, None, 2.0, 1.0])
    lines.insert(1, {"step": 2, "loss": 99.0, "skipped": True})
    folder = run_folder(tmp_path / "run", lines, status="done", peak_memory_bytes=[2**30])
    page = Page(write_run_page(folder).read_text())
    ((x1, y4), (x2, y3)), ((x4, _), (_, y1)) = page.lines()
    assert (x4 - x1, y1 - y4) == pytest.approx((3 * (x2 - x1), 3 * (y3 - y4)), abs=0.5)
    assert y1 > y4
    assert "1 GiB" in page.text


def test_other_lines_neither_break_a_curve_nor_the_page(tmp_path):
    lines = steps([4.0, 3.0, 2.0, 1.0])
    lines.insert(2, {"step": 2, "logged_by_a_callback": 1.0, "lr": 10**400})
    folder = run_folder(tmp_path / "0", lines)
    report_sweep(tmp_path, [SweepJob(folder, [])])
    for page in write_run_page(folder), tmp_path / "report.html":
        assert {len(line) for line in Page(page.read_text()).lines()} == {4}


def test_a_sweep_reads_each_line_once(tmp_path, caplog):
    folder = run_folder(tmp_path / "0", [*steps([4.0, 3.0]), {"step": "damaged"}])
    report_sweep(tmp_path, [SweepJob(folder, [])])
    assert caplog.text.count("is damaged") == 1


def test_a_run_with_no_step_gets_a_page(tmp_path):
    assert "no step" in write_run_page(tmp_path).read_text()


def test_a_long_run_makes_a_small_page(tmp_path):
    rng = random.Random(0)
    folder = run_folder(tmp_path / "run", steps(2 + rng.random() for _ in range(100_000)))
    assert write_run_page(folder).stat().st_size < 30_000


def test_thinning_keeps_spikes_ends_and_gaps():
    points = [(step, None if 5000 < step < 6000 else 50.0 if step == 777 else 1.0) for step in range(20_000)]
    kept = thinned(points)
    assert {points[0], points[777], points[-1]} <= set(kept)
    assert len(Page(chart("Loss", [Series("a", "red", kept)])).lines()) == 2


@pytest.mark.parametrize("values", [[1.0], [0.0, 0.0], [-3.0, 2.0], [1e-30, 1e-30], [2.0, 2.0, 3e38], [7, 7]])
def test_any_values_stay_inside_the_chart(values):
    page = Page(chart("Loss", [Series("a", "red", list(enumerate(values, 1)))]))
    dots = [(float(found["cx"]), float(found["cy"])) for tag, found in page.tags if tag == "circle"]
    assert len(dots) == len(values)
    assert all(0 < x < 480 and 0 < y < 300 for x, y in dots)


def test_a_sweep_is_ranked_and_text_stays_text(tmp_path, capsys):
    hostile = '=1+1 <script>"x",[red]\x1b[2J'
    outcomes = [("0.1", 3.0, None), (hostile, 0.5, hostile), ("-0.3", 2.0, None), ("0.4", None, None)]
    jobs = []
    for index, (value, val_loss, error) in enumerate(outcomes):
        folder = run_folder(tmp_path / str(index), steps([5.0, 4.0]), status="done", val_loss=val_loss)
        jobs.append(SweepJob(folder, ["+recipe=tiny", f"x={value}"], error))
    jobs.append(SweepJob(tmp_path / "never made", ["+recipe=tiny", "x=5"], "x is too big"))
    report_sweep(tmp_path, jobs)

    out = capsys.readouterr().out
    table = [line.split()[:2] for line in out.splitlines()[1:7]]
    assert table == [["#", "x"], ["1", "-0.3"], ["2", "0.1"], ["3", "0.4"], ["-", "=1+1"], ["-", "5"]]
    assert "x is too big" in out
    assert "\x1b" not in out

    with (tmp_path / "sweep.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["val_loss"] for row in rows] == ["2.0", "3.0", "", "0.5", ""]
    assert [row["status"] for row in rows] == ["done"] * 3 + ["failed"] * 2
    assert (rows[0]["x"], rows[0]["recipe"]) == ("-0.3", "tiny")
    assert rows[3]["x"] == rows[3]["error"] == '\'=1+1 <script>"x",[red]\\x1b[2J'

    html = (tmp_path / "report.html").read_text()
    page = Page(html)
    assert len(page.lines()) == 4 * 6
    assert "Every job: shardtrain +recipe=tiny" in page.text
    assert "<script>" in page.text
    assert not {"script", "link", "img"} & {tag for tag, _ in page.tags}
    assert "://" not in html


def test_a_sweep_is_drawn_by_tokens_and_smoothed(tmp_path):
    jobs = []
    for tokens in 1_000_000, 2_000_000:
        lines = [{**line, "tokens": tokens} for line in steps([4.0, 2.0, 4.0, 2.0])]
        lines.insert(1, {"step": 2, "loss": 9.0, "tokens": 10**9, "skipped": True})
        jobs.append(SweepJob(run_folder(tmp_path / str(tokens), lines), [f"+batch={tokens}"]))
    report_sweep(tmp_path, jobs)
    html = (tmp_path / "report.html").read_text()
    views = {name: Page(view) for name, view in re.findall(r'<div class="([\w ]+)">(.*?)</div>', html)}
    buttons = {found["id"] for tag, found in Page(html).tags if tag == "input"}
    assert buttons == {name for classes in views for name in classes.split()}

    double, single = views["steps off"].lines()
    assert double == single
    double, single = views["tokens off"].lines()
    assert [x for x, _ in double[:2]] == [x for x, _ in single[1::2]]
    assert "8M" in views["tokens off"].text
    assert "+batch=2000000" in views["tokens off"].text
    # The axis spans 4 down to the lowest mean, which is the second: (0.9 × 4 + 2) / 1.9.
    first, second, third, _ = (y for _, y in views["steps light"].lines()[0])
    means = 4, 5.6 / 1.9, (0.81 * 4 + 0.9 * 2 + 4) / 2.71
    assert (third - first) / (second - first) == pytest.approx((means[2] - 4) / (means[1] - 4), abs=0.005)
