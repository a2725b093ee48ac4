"""`sb result trend`."""

import json
import math

import numpy as np
import pytest

from sb.compare.decay import fit, load_settings
from sb.compare.timeline import read_timeline
from sb.compare.trend import trend_of
from sb.errors import UsageError
from sb.report.trend_page import as_html
from sb.verdict.load.source import find_runs
from sb.verdict.settings.thresholds import load_thresholds
from tests.support.weeks import CPU, GEMM, Card, Weeks

THRESHOLDS, SETTINGS = load_thresholds(), load_settings()


@pytest.fixture
def weeks(tmp_path):
    return Weeks(tmp_path / "runs")


def followed(*paths):
    return trend_of(read_timeline(paths, THRESHOLDS), THRESHOLDS, SETTINGS)


def named(parts):
    return [(one.node, one.part) for one in parts]


def wear(weeks, cards, runs=5, loss=0.02):
    for _ in range(runs):
        weeks.run(f"run{99 - weeks.week}")  # The names sort the wrong way.
        for card in cards:
            card.speed *= 1 - loss


def test_a_part_that_loses_two_percent_a_week_is_named_by_the_fifth_run(weeks):
    wear(weeks, [weeks.hosts["n2"].cards[3]])
    trend = followed(weeks.folder)
    ((decay,), (loss,)) = trend.decayed, trend.decayed[0].losses
    assert (decay.node, decay.part, decay.serials, loss.metric, loss.since) == (
        "n2",
        "GPU 3",
        ["S2-3"],
        GEMM,
        0,
    )
    assert loss.weekly == pytest.approx(0.02, abs=0.002)
    assert (trend.exit_code, trend.fleet, trend.suspects) == (1, [], [])


def test_it_is_followed_through_a_move_a_new_name_and_a_driver_update(weeks):
    card = weeks.hosts["n2"].cards[3]
    wear(weeks, [card], 2)
    weeks.swap("n2", 3, "n4", 0)
    weeks.gpu_driver = "590.2"
    for one in weeks.cards:
        one.speed *= 0.95
    wear(weeks, [card], 2)
    weeks.hosts["renamed"] = weeks.hosts.pop("n4")
    wear(weeks, [card], 1)
    trend = followed(*weeks.folder.iterdir(), weeks.folder)
    (step,) = trend.fleet
    assert (named(trend.decayed), len(trend.runs)) == ([("renamed", "GPU 0")], 5)
    assert (step.kind, step.run, [one.metric for one in step.shifts]) == ("step", 2, [GEMM])
    assert step.setup[0].endswith("580.1 -> 590.2")


@pytest.mark.parametrize(
    ("factor", "nodes", "code"), [(0.95, 12, 0), (0.85, 12, 3), (0.85, 4, 3), (0.85, 6, 3), (1.1, 12, 0)]
)
def test_a_step_that_many_share_is_one_finding_and_blames_no_part(tmp_path, factor, nodes, code):
    weeks = Weeks(tmp_path, 12)
    wear(weeks, [], 2)
    for card in weeks.cards[: 4 * nodes]:
        card.speed *= factor
    wear(weeks, [], 5)
    trend = followed(tmp_path)
    (step,) = trend.fleet
    assert (step.run, trend.decayed, trend.suspects, trend.exit_code) == (2, [], [], code)
    assert step.nodes == list(weeks.hosts)[:nodes]
    assert [one.change for one in step.shifts] == [pytest.approx(factor - 1, abs=0.005)]


@pytest.mark.parametrize("first", [4, 10])
def test_nodes_that_get_an_update_late_are_not_blamed(tmp_path, first):
    weeks = Weeks(tmp_path, 12)
    for wave in (weeks.cards[: 4 * first], weeks.cards[4 * first : 4 * first + 8]):
        wear(weeks, [], 2)
        for card in wave:
            card.speed *= 0.93
    wear(weeks, [], 5)
    trend = followed(tmp_path)
    assert ([len(one.nodes) for one in trend.fleet], trend.decayed, trend.suspects) == ([first], [], [])


def test_a_step_that_was_undone_passes(weeks):
    for speed in (1, 1, 0.8, 1, 1):
        for card in weeks.cards:
            card.speed = speed
        weeks.run()
    trend = followed(weeks.folder)
    assert ([one.run for one in trend.fleet], trend.exit_code) == ([2, 3], 0)


def test_a_fleet_that_wears_throughout_drifts(weeks):
    wear(weeks, weeks.cards)
    trend = followed(weeks.folder)
    assert ([one.kind for one in trend.fleet], trend.decayed, trend.exit_code) == (["drift"], [], 3)


@pytest.mark.parametrize("size", [1, 2, 6])
def test_what_all_gpus_of_a_node_share_is_one_finding(tmp_path, size):
    weeks = Weeks(tmp_path, size)
    wear(weeks, weeks.hosts["n0"].cards, 6)
    assert named(followed(tmp_path).decayed) == [("n0", "all GPUs")]


def test_a_slower_new_part_has_not_decayed_and_its_forerunner_no_longer_fails(weeks):
    wear(weeks, [weeks.hosts["n2"].cards[3]])
    weeks.hosts["n2"].cards[3] = Card("new", 0.88)
    wear(weeks, [], 1)
    trend = followed(weeks.folder)
    assert (trend.exit_code, trend.suspects, [one.serials for one in trend.replaced]) == (0, [], [["S2-3"]])


def test_a_decayed_part_stays_named_while_its_node_is_away(weeks):
    wear(weeks, [weeks.hosts["n2"].cards[3]])
    weeks.run(only=["n0", "n1"])
    assert named(followed(weeks.folder).decayed) == [("n2", "GPU 3")]


@pytest.mark.parametrize(("runs", "code"), [(1, 0), (2, 0), (4, 1)])
def test_a_sudden_drop_is_a_suspect_until_it_has_lasted(weeks, runs, code):
    wear(weeks, [], 4)
    weeks.hosts["n1"].cpu = 0.8
    wear(weeks, [], runs)
    trend = followed(weeks.folder)
    (found,) = trend.decayed or trend.suspects
    assert (found.node, found.losses[0].metric, found.losses[0].since, trend.exit_code) == (
        "n1",
        CPU,
        3,
        code,
    )


def test_runs_of_other_work_are_not_weighed(weeks):
    wear(weeks, [weeks.hosts["n2"].cards[3]], 4)
    weeks.run(fingerprint="other")
    trend = followed(weeks.folder)
    assert not trend.tested
    assert "workloads differ" in trend.notes[0]


@pytest.mark.parametrize(
    ("percents", "is_named"),
    [
        ([0, 2, 4, 6, 8], True),
        ([0, 2, 24, 6, 8], True),
        ([0, 2, 4, 6, 28], True),
        ([0, 0, 0, 0, 0, 0, 2, 4, 6, 8], True),
        ([0, 0, 5, 30, 6, 20, 12, 40], True),
        ([0, 0, 0, *[6] * 30], True),
        ([0, 0, 0, 20, 20], False),
        ([0, 0, 20, 20, 20], False),
        ([-5, 0, 0, 0, 0], False),
        ([0, 0.3, 0.6, 0.9, 1.2], False),
    ],
)
def test_the_evidence_in_a_large_fleet(percents, is_named):
    found = fit(-np.array(percents) / 100, 7.0 * np.arange(len(percents)), 0.003, 0.04, SETTINGS)
    assert (found.evidence > math.log(4096 * 16 / SETTINGS.false_alarms)) == is_named


def test_summaries_are_ordered_by_their_folders_names(tmp_path):
    for week in reversed(range(5)):
        (folder := tmp_path / f"2026-03-{1 + 7 * week:02}_09-00-00").mkdir()
        rows = ({"node": f"n{n}", "mem-bw/h2d_bw:0": 25 * 0.98 ** (week * (n == 3))} for n in range(8))
        (folder / "results-summary.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert named(followed(tmp_path).decayed) == [("n3", "GPU 0")]


def test_bad_input_names_its_path(tmp_path):
    with pytest.raises(UsageError, match="holds no run"):
        followed(tmp_path)
    with pytest.raises(UsageError, match="nowhere"):
        followed(tmp_path / "nowhere")


def test_the_page_escapes_names_and_draws_a_single_run(weeks):
    weeks.run("<script>")
    page = as_html(followed(weeks.folder))
    assert "Too few runs" in page
    assert "&lt;script&gt;" in page
    assert "<script" not in page


def test_the_command_names_the_part_and_writes_its_page(sb):
    weeks = Weeks(sb.folder / "runs")
    wear(weeks, [weeks.hosts["n2"].cards[3]])
    done = sb("result", "trend", "runs", "--output-dir", "out").expect(1)
    assert "n2 GPU 3 (serial S2-3): gemm-flops/fp16_tc_flops has lost" in done.out
    assert json.loads((sb.folder / "out/trend.json").read_text())["outcome"] == "decayed"
    assert 'class="marked"' in (sb.folder / "out/trend.html").read_text()


def test_a_drift_names_only_the_nodes_that_wear(tmp_path):
    weeks, worn = Weeks(tmp_path, 6), ["n0", "n1", "n2", "n3"]
    wear(weeks, [card for node in worn for card in weeks.hosts[node].cards])
    assert [(one.kind, one.nodes) for one in followed(tmp_path).fleet] == [("drift", worn)]


def test_a_run_that_is_named_counts_once(tmp_path):
    for name in ("jobs.jsonl", "results-summary.jsonl"):
        (tmp_path / name).touch()
    assert find_runs(tmp_path) == [tmp_path]
