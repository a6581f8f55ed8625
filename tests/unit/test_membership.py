import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfdist
from tfdist.cluster.exits import Exit
from tfdist.cluster.spec import place
from tfdist.experience import Delivery, Episode
from tfdist.policy.snapshot import Snapshot
from tfdist.run.console import Console
from tfdist.run.schedule import Due
from tfdist.tasks.link import host_message
from tfdist.tasks.membership import CRASH_LOOP, Identity, Membership
from tfdist.tasks.patience import Patience
from tfdist.wire import chief_pb2 as pb
from tfdist.wire.calls import Forgotten, Refused

LISTED = {"chief": "a:1", "ps": ["p:1"], "worker": ["b:1", "c:1"]}


class Heard(Console):
    def __init__(self):
        self.lines, self.verbose = [], True

    def _say(self, text, aloud):
        self.lines.append(text)


class Run:
    def __init__(self, **settings):
        config = tfdist.Config(env="CartPole-v1", envs_per_worker=2, timeouts={"lease": 10, "join": 60}, **settings)
        self.console = Heard()
        self.membership = Membership(config, place(config), Identity("run", 0, "session"), self.console)
        self.patience = Patience(self.membership, config.timeouts, False, self.console)

    def join(self, name, host=None, job="worker", pid=1, run_id=""):
        host = host_message(host or self.membership.local_secret, run_id)
        return self.membership.join(pb.JoinRequest(host=host, name=name, job=job, pid=pid))[1]

    def beat(self, host, *names, **more):
        return self.membership.heartbeat(pb.HeartbeatRequest(host=host_message(host, ""), members=names, **more))

    def wait(self, seconds, starting=True):
        for _ in range(seconds):
            self.membership.pass_time(1)
            self.patience.pass_time(1, starting=starting, lost_servers=[])

    @property
    def said(self):
        return "\n".join(self.console.lines)


events = st.tuples(st.sampled_from(["join", "beat", "leave", "wait"]), st.integers(0, 3), st.integers(0, 1))


@given(st.lists(events, max_size=30))
def test_members_never_share_an_env_index_or_a_seed_and_only_heard_hosts_keep_their_place(events):
    run, seeds, silence = Run(cluster=LISTED), [], {}
    for event, number, life in events:
        name, host = f"worker-{number}", f"host-{number}-{life}"
        with contextlib.suppress(Refused):
            if event == "join":
                seeds.append(tuple(run.join(name, host).seed))
            elif event == "wait":
                run.wait(4)
                silence = {key: seconds + 4 for key, seconds in silence.items()}
                continue
            else:
                run.beat(host, name, leaving=event == "leave")
            silence[f"@{host}"] = 0
        members = run.membership.roster.members.values()
        indices = [index for member in members for index in member.seat.env_indices]
        assert len(indices) == len(set(indices)) == 2 * len(members)
        assert all(silence[member.host] <= 10 for member in members)
    assert len(seeds) == len(set(seeds))


def test_a_silent_host_is_forgotten_and_may_join_again():
    run = Run(cluster=LISTED)
    quiet, loud = run.join("worker-0", "quiet"), run.join("worker-1", "loud")
    for _ in range(3):
        run.wait(4)
        run.beat("loud", "worker-1")
    assert run.membership.member(loud.member)
    with pytest.raises(Forgotten):
        run.membership.member(quiet.member)
    assert run.join("worker-0", "quiet").env_indices == quiet.env_indices


def test_a_replacement_pod_takes_the_seat_and_the_old_one_is_turned_away():
    run = Run(cluster=LISTED)
    run.join("worker-0", "old")
    run.join("worker-0", "new")
    with pytest.raises(Refused, match="has joined as worker-0"):
        run.beat("old", "worker-0")


def test_only_crashes_in_a_row_are_a_crash_loop():
    run = Run(workers=1)
    for pid in range(3 * CRASH_LOOP):
        run.join("worker-0", pid=pid)
        if pid < 2 * CRASH_LOOP + 1:
            run.membership.roster.seats["worker-0"].failures = 0
        assert run.membership.failure is None
        run.membership.ended(Exit("worker-0", pid, "crashed", "was killed by SIGSEGV"))
    assert "SIGSEGV" in str(run.membership.failure)


def test_one_unfit_host_does_not_end_a_run_but_the_last_one_does():
    run = Run(cluster=LISTED)
    for number in range(2):
        assert run.membership.failure is None
        run.join(f"worker-{number}", f"host-{number}")
        notice = pb.Exit(name=f"worker-{number}", pid=1, kind="unfit", reason="No module named 'sim'")
        run.beat(f"host-{number}", f"worker-{number}", exits=[notice])
    assert isinstance(run.membership.failure, tfdist.ConfigError)
    assert "No module named 'sim'" in run.said


def test_the_chief_says_whom_it_waits_for_and_gives_up_at_the_deadline():
    run = Run(cluster=LISTED)
    run.wait(59)
    assert run.membership.failure is None
    assert "Waiting for worker-0, worker-1, for up to 45 s more" in run.said
    run.wait(1)
    assert "waited 60 s for worker-0, worker-1" in str(run.membership.failure)


def test_a_worker_that_is_slow_to_make_its_envs_is_not_a_missing_one():
    run = Run(workers=1)
    run.join("worker-0")
    run.wait(600)
    assert (run.membership.failure, run.patience.waiting_for) == (None, "the envs of worker-0")


def test_a_ps_that_the_chief_cannot_know_of_is_refused_by_name():
    with pytest.raises(Refused, match=r"ps-3: .*cluster\.ps"):
        Run(cluster=LISTED).join("ps-3", "host", job="ps")


def test_all_the_processes_of_an_unfit_host_are_given_up_together():
    run = Run(cluster=LISTED, worker_processes=2)
    run.join("worker-0", "bad")
    run.join("worker-0.1", "bad", pid=2)
    run.beat("bad", "worker-0", "worker-0.1", exits=[pb.Exit(name="worker-0", pid=1, kind="unfit")])
    assert (run.membership.roster.awaited("worker"), run.membership.roster.members) == (["worker-1", "worker-1.1"], {})


def test_a_crash_that_happened_while_the_chief_was_away_bars_no_host():
    run = Run(cluster={"chief": "a:1", "worker": []})
    run.beat("host", "worker-7", exits=[pb.Exit(name="worker-7", pid=1, kind="crashed")])
    assert run.join("worker-7", "host").member


def test_a_death_is_heard_once_but_a_new_pod_may_reuse_its_pid():
    run = Run(cluster=LISTED)
    run.join("worker-0", "old", pid=9)
    for _ in range(2):
        run.beat("old", "worker-0", exits=[pb.Exit(name="worker-0", pid=9, kind="crashed")])
    run.join("worker-0", "new", pid=9)
    run.beat("new", "worker-0", exits=[pb.Exit(name="worker-0", pid=9, kind="failed", reason="it raised")])
    assert (run.membership.restarts, "it raised" in str(run.membership.failure)) == (1, True)


def test_an_evaluation_that_crashed_goes_on_episode_by_episode_with_new_seeds():
    run, seeds = Run(workers=1, evaluation={"episodes": 3}), []
    dispatch = run.membership.dispatch
    dispatch.evaluations.append(Due(number=0, steps=0, training_episodes=0, snapshot=Snapshot.pack("", 0, [], [])))
    for pid, played in enumerate([0, 1, 2]):
        member = run.membership.member(run.join("evaluator", job="evaluator", pid=pid).member)
        member.ready, (lane,) = True, member.lanes
        while dispatch.offer(lane):
            work = lane.job.message.evaluation
            seeds.append(tuple(work.seed))
            assert work.episodes == (1 if pid else 3)
            if (played := played - 1) < 0:
                break
            dispatch.complete(lane, Delivery(version=0, steps=1, columns=0, episodes=[Episode(pid, 1, 0)]))
        run.membership.ended(Exit("evaluator", pid, "crashed", "was killed by SIGSEGV"))
    ((_, whole),) = dispatch.evaluated
    assert ([episode.total_reward for episode in whole.episodes], len(set(seeds))) == ([1, 2, 2], 5)
