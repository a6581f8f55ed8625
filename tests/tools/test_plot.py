"""What `tfdist plot` draws round a run's evaluation score."""

import json

import pytest
from matplotlib.figure import Figure

from tfdist.cli import main


@pytest.fixture
def panel_of(tmp_path, monkeypatch):
    def panel_of(*evaluations):
        (tmp_path / "config.yaml").write_text("env: CartPole-v1\n")
        (tmp_path / "metrics.jsonl").write_text('{"steps": 100, "mean_return": 1}\n')
        (tmp_path / "evaluations.jsonl").write_text("".join(json.dumps(row) + "\n" for row in evaluations))
        figures = []
        monkeypatch.setattr(Figure, "savefig", lambda self, *_, **__: figures.append(self))
        assert main(["plot", str(tmp_path)]) == 0
        return figures[0].axes[1]

    return panel_of


def score(steps, mean_return, standard_error, **more):
    return {"steps": steps, "mean_return": mean_return, "standard_error": standard_error, "baseline_return": 7, **more}


def test_the_baseline_is_a_dashed_line(panel_of):
    axes = panel_of(score(0, 10, 1), score(100, 50, 4))
    assert [list(line.get_ydata()) for line in axes.get_lines() if line.get_linestyle() == "--"] == [[7, 7]]


def test_the_band_is_two_standard_errors_wide_on_each_side(panel_of):
    (band,) = panel_of(score(0, 10, 1), score(100, 50, 4)).collections
    assert set(map(tuple, band.get_paths()[0].vertices.tolist())) == {(0, 8), (0, 12), (100, 42), (100, 58)}


def test_a_baselines_return_is_not_drawn_among_win_rates(panel_of):
    axes = panel_of(score(0, 0, 1, win_rate=0.5), score(100, 1, 1, win_rate=0.9))
    assert [line.get_linestyle() for line in axes.get_lines()] == ["-"]
