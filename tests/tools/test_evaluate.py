"""`tfdist evaluate` and `load_policy` on a stored policy, whose simulator misbehaves."""

import json
import random

import gymnasium
import imageio.v3 as imageio
import numpy as np
import pytest
from gymnasium.wrappers import TransformReward
from in_process import SMALL_ENGINE, Training
from processes import tfdist_command
from stored_policies import write_policy
from toys import Puppet

import tfdist
from tfdist.cli import main
from tfdist.envs.factories import EnvFactory


@pytest.fixture(scope="module")
def puppeteer(tmp_path_factory):
    return Training(Puppet, env_kwargs={"folder": tmp_path_factory.mktemp("puppet")}, inference=SMALL_ENGINE)


@pytest.fixture
def run(puppeteer, tmp_path):
    env = EnvFactory(["toys:Brittle"] * 3, {"folder": str(tmp_path)}).to_text()
    (folder := tmp_path / "checkpoints").mkdir()
    write_policy(folder / "step-1.zip", puppeteer.program, puppeteer.snapshot(), env=env, env_timeout_seconds=4)
    return tmp_path


def test_it_plays_every_episode_of_a_simulator_that_crashes_or_hangs(run, capsys):
    (run / "segfault").touch()
    (run / "hang").touch()
    assert main(["evaluate", str(run), "--json"]) == 0
    output, error = capsys.readouterr()
    assert (json.loads(output)["returns"], json.loads(output)["crashed_episodes"]) == ([8] * 10, 2)
    assert ("SIGSEGV" in error, "longer than timeouts.env" in error) == (True, True)


def test_it_keeps_the_scores_despite_a_seed_or_a_close_that_crashes(run, capsys):
    (run / "cursed-seed").touch()
    (run / "segfault-in-close").touch()
    assert main(["evaluate", str(run), "--json"]) == 0
    output, error = capsys.readouterr()
    assert json.loads(output)["returns"] == [8] * 10
    assert (error.count("after 0 of 10 episodes"), error.count("while it closed, it was killed by SIGSEGV")) == (2, 1)


@pytest.mark.parametrize(("fault", "said"), [("always-segfault", "died 5 times"), ("raise", "the tank is full")])
def test_it_exits_1_with_the_cause_if_the_simulator_cannot_be_played(run, capsys, fault, said):
    (run / fault).touch()
    assert main(["evaluate", str(run)]) == 1
    assert said in capsys.readouterr().err


def test_it_exits_1_if_a_crash_cuts_the_film_short(run, capsys):
    (run / "segfault").touch()
    assert main(["evaluate", str(run), "--video", str(run / "film.gif")]) == 1
    assert "the video is not whole" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words", [["evaluate", "."], ["check", "env=toys:Puppet", "env_kwargs.folder=.", "start_method=exec", "workers=1"]]
)
def test_sigterm_leaves_nothing_behind(run, words):
    (run / "slow").touch()
    (temporary := run / "temporary").mkdir()
    with tfdist_command(*words, folder=run, env={"TMPDIR": str(temporary)}) as command:
        command.until(lambda: list(run.glob("made-*")), "it made an env")
        command.process.terminate()
        assert command.wait() == 143
        command.leaves_nothing()
    assert not list(temporary.glob("tfdist*"))


@pytest.mark.parametrize("ending", ["mp4", "gif"])
def test_a_film_runs_in_real_time(run, ending):
    assert main(["evaluate", str(run), "--episodes", "1", "--video", str(film := run / f"film.{ending}")]) == 0
    assert imageio.immeta(film)["duration"] == (4 if ending == "mp4" else 8 * 500)  # seconds, or milliseconds


class Lottery(Puppet):
    """Pays what it draws from Python's global generator, which it seeds itself, as some simulators do."""

    def reset(self, *, seed=None, options=None):
        random.seed(seed)
        return super().reset(seed=seed, options=options)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, random.random(), *rest

    def render(self):
        return np.full((16 + 16 * self.index, 16, 3), 100 + 100 * self.index, np.uint8)


def lottery_return(folder, seed):
    env = Lottery(folder, 0)
    env.reset(seed=seed)
    return sum(env.step(0)[1] for _ in range(env.length))


def test_a_film_shows_each_listed_env_in_turn(run):
    def needing_a_mode(folder, env_index, render_mode):
        return Lottery(folder, env_index)

    settings = {"env": [Lottery, needing_a_mode], "env_kwargs": {"folder": run}, "episodes": 3}
    tfdist.evaluate(run, **settings, video=run / "film.mp4")
    shades = [frame[16, 8, 0] for frame in imageio.imiter(run / "film.mp4")]
    assert shades == pytest.approx([100] * 8 + [200] * 8 + [100] * 8, abs=10)


def test_listed_envs_that_share_a_global_generator_play_the_episodes_of_their_seeds(run, capsys):
    words = [f"env=[{__name__}:Lottery, {__name__}:Lottery]", f"env_kwargs.folder={run}", "baseline=false"]
    assert main(["evaluate", str(run), *words, "--episodes", "3", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["returns"] == pytest.approx([lottery_return(run, seed) for seed in found["seeds"]])


def test_it_says_how_sure_the_gain_over_the_baseline_is(run, capsys):
    found = tfdist.evaluate(run, env=Lottery, env_kwargs={"folder": run}, baseline=lambda observation: 1)
    assert found.standard_error > 0.1
    assert "for its baseline on the same 10 episodes: 0 (95% interval 0 to 0)." in capsys.readouterr().err


def test_from_python_it_takes_objects_where_the_command_takes_names(run, capsys):
    halved = {"name": TransformReward, "kwargs": {"func": lambda reward: reward / 2}}
    found = tfdist.evaluate(run, episodes=2, env_kwargs={"length": 6}, env_wrappers=[halved])
    assert (type(found), found.returns, found.run) == (tfdist.Evaluation, (3, 3), None)
    assert tfdist.evaluate(run, episodes=1, env=lambda: Puppet(run, 0, length=5)).returns == (5,)
    words = ["env_kwargs.length=6", "env_wrappers=[{name: TimeLimit, kwargs: {max_episode_steps: 4}}]"]
    assert main(["evaluate", str(run), *words, "--episodes", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == [4]
    assert main(["evaluate", str(run), "workers=4"]) == 2
    with pytest.raises(tfdist.ConfigError, match="episodes"):
        tfdist.evaluate(run, episodes=0)


def test_check_from_python_takes_objects(tmp_path, capsys):
    tfdist.check(
        env=lambda: Puppet(tmp_path, 0), workers=1, evaluation=False, inference="tensorflow", start_method="exec"
    )
    assert "No problems found." in capsys.readouterr().out
    with pytest.raises(tfdist.ConfigError, match=r"found 1 problem:\n- algorithm: sac needs Box actions"):
        tfdist.check(env="CartPole-v1", algorithm="sac", workers=0, evaluation=False)


def test_check_refuses_a_recurrent_policy_for_live_agents():
    spaces = {"observation_space": {"type": "Discrete", "n": 2}, "action_space": {"type": "Discrete", "n": 2}}
    with pytest.raises(tfdist.ConfigError, match="cannot be recurrent"):
        tfdist.check(**spaces, model={"memory": "gru"}, inference="tensorflow", xla=False)


def test_a_trace_holds_the_policys_steps_despite_a_crash(run, capsys):
    (run / "segfault").touch()
    assert main(["evaluate", str(run), "--episodes", "4", "--trace", str(run / "steps.jsonl"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["baseline_return"] == 8
    rows = list(map(json.loads, (run / "steps.jsonl").read_text().splitlines()))
    assert [(row["episode"], row["step"]) for row in rows] == [(one, step) for one in range(4) for step in range(8)]


class Blind(gymnasium.Wrapper):
    def __init__(self, folder):
        super().__init__(Puppet(folder, 0))

    def render(self):
        raise NotImplementedError


@pytest.mark.parametrize("env", [Blind, lambda **kwargs: Blind(**kwargs)], ids=["no render", "no render_mode"])
def test_a_film_of_an_env_that_does_not_render_is_refused_plainly(run, env):
    with pytest.raises(tfdist.ConfigError, match=r"^--video: .* draws no picture"):
        tfdist.evaluate(run, env=env, env_kwargs={"folder": run}, video=run / "film.gif")
    assert not (run / "film.gif").exists()


def test_a_breakpoint_in_a_child_process_says_to_set_workers_to_0(run):
    def paused():
        breakpoint()
        return Puppet(run, 0)

    with pytest.raises(tfdist.TfdistError, match=r"breakpoint.* set workers=0"):
        tfdist.evaluate(run, env=paused)
