import contextlib
import logging

import pytest
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st

import tfdist
from tfdist.cluster.control.coordinator import Coordinator
from tfdist.cluster.control.membership import ClusterIdentity
from tfdist.cluster.control.plan import RunPlan
from tfdist.cluster.processes.child import Exit
from tfdist.cluster.spec import place
from tfdist.cluster.task_start import WorkerSetup
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import Forgotten, Refused
from tfdist.cluster.wire.connection import host_message
from tfdist.core.chunk import Chunk
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.events import Episode
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces
from tfdist.envs.pool import CRASH_LOOP
from tfdist.sampling.sampler import EpisodeRequest

LISTED = {"chief": "a:1", "ps": ["p:1"], "worker": ["b:1", "c:1"]}
AS_THEY_COME = {"chief": "a:1", "worker": []}


def setup_in(welcome):
    return WorkerSetup.model_validate_json(welcome.setup)


def envs_in(welcome):
    return setup_in(welcome).env_indices


def generations_in(welcome):
    return [slot.generation for slot in setup_in(welcome).slots]


class Run(logging.Handler):
    def __init__(self, **settings):
        super().__init__()
        size = {} if "envs" in settings else {"envs_per_worker": 2}
        config = tfdist.Config(env="CartPole-v1", timeouts={"lease": 10, "join": 60}, **size, **settings)
        log, self.said = logging.Logger("test"), ""
        log.addHandler(self)
        plan = RunPlan(config, place(config), 0, "session")
        self.coordinator = Coordinator(plan, ClusterIdentity("run", "secret"), None, log)
        self.membership, self.members = self.coordinator.membership, self.coordinator.members

    def emit(self, record):
        self.said += f"{record.getMessage()}\n"

    def join(self, name, host="secret", job="worker", pid=1, run_id=""):
        return self.membership.join(pb.JoinRequest(host=host_message(host, run_id), name=name, job=job, pid=pid))

    def join_and_prepare(self, name, host="secret", **more):
        welcome = self.join(name, host, **more)
        self.membership.note_ready(self.membership.member(welcome.member))
        return welcome

    def beat(self, host, *names, **more):
        return self.membership.heartbeat(pb.HeartbeatRequest(host=host_message(host, ""), members=names, **more))

    def wait(self, seconds, needs_spaces=True):
        self.coordinator._env_spaces = None if needs_spaces else EnvSpaces.of_one(Spaces(Discrete(2), Discrete(2)))
        for _ in range(seconds):
            self.coordinator.pass_time(1, [])


events = st.tuples(st.sampled_from(["join", "beat", "leave", "wait"]), st.integers(0, 3), st.integers(0, 1))


@given(st.lists(events, max_size=30))
def test_the_members_of_hosts_that_are_heard_never_share_an_env_index_or_a_seed(events):
    run, seeds, silence = Run(cluster=LISTED), [], {}
    for event, number, life in events:
        name, host = f"worker-{number}", f"host-{number}-{life}"
        with contextlib.suppress(Refused):
            if event == "join":
                seeds.append(setup_in(run.join(name, host)).global_seed)
            elif event == "wait":
                run.wait(4)
                silence = {key: seconds + 4 for key, seconds in silence.items()}
                continue
            else:
                run.beat(host, name, leaving=event == "leave")
            silence[f"@{host}"] = 0
        members = run.members.by_id.values()
        indices = [slot.index for member in members for slot in member.slots]
        assert len(indices) == len(set(indices)) == 2 * len(members)
        assert all(silence[member.host] <= 10 for member in members)
    assert len(seeds) == len(set(seeds))


def test_a_silent_host_is_forgotten_until_it_joins_again():
    run = Run(cluster=LISTED)
    quiet, loud = run.join("worker-0", "quiet"), run.join("worker-1", "loud")
    for _ in range(3):
        run.wait(4)
        run.beat("loud", "worker-1")
    assert run.membership.member(loud.member)
    with pytest.raises(Forgotten):
        run.membership.member(quiet.member)
    assert envs_in(run.join("worker-0", "quiet")) == envs_in(quiet)


def test_a_pod_is_turned_away_once_its_replacement_has_joined():
    run = Run(cluster=LISTED)
    run.join("worker-0", "old")
    run.join("worker-0", "new")
    with pytest.raises(Refused, match="has joined as worker-0"):
        run.beat("old", "worker-0")


def test_five_crashes_in_a_row_end_the_run():
    run = Run(workers=1)
    for pid in range(CRASH_LOOP):
        assert run.membership.failure is None
        run.join("worker-0", pid=pid)
        run.membership.note_exit(Exit("worker-0", pid, "crashed", "was killed by SIGSEGV"))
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


def test_the_chief_names_whom_it_waits_for_until_its_deadline():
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
    assert (run.membership.failure, run.coordinator.deadlines.waiting_for) == (None, "the envs of worker-0")


def test_a_worker_is_not_missed_while_it_waits_for_the_chiefs_networks():
    run = Run(envs=2, workers=1)
    run.join("worker-0")
    run.wait(61, needs_spaces=False)
    assert ("going on without" in run.said, run.coordinator.deadlines.waiting_for) == (False, "")


def test_a_ps_that_the_chief_cannot_know_of_is_refused_by_name():
    with pytest.raises(Refused, match=r"ps-3: .*cluster\.ps"):
        Run(cluster=LISTED).join("ps-3", "host", job="ps")


def test_all_the_processes_of_an_unfit_host_are_given_up_together():
    run = Run(cluster=LISTED, worker_processes=2)
    run.join("worker-0", "bad")
    run.join("worker-0.1", "bad", pid=2)
    run.beat("bad", "worker-0", "worker-0.1", exits=[pb.Exit(name="worker-0", pid=1, kind="unfit")])
    assert (run.members.awaited("worker"), run.members.by_id) == (["worker-1", "worker-1.1"], {})


def test_a_crash_that_happened_while_the_chief_was_away_bans_no_host():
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
    assert (run.membership.worker_restarts, "it raised" in str(run.membership.failure)) == (1, True)


def evaluation_after(losses):
    """Plays three episodes, on evaluators that each deliver so many parts and are then lost in that way."""
    run = Run(workers=1, evaluation=True)
    queue, scheduler = run.coordinator.scheduler.evaluations, run.coordinator.scheduler
    queue.add(EpisodeRequest(snapshot=Snapshot.pack("", 0, [], []), deterministic=True, episodes=3, seed=(0,)))
    for pid, (parts, crashes) in enumerate(losses):
        (lane,) = run.membership.member(run.join_and_prepare("evaluator", job="evaluator", pid=pid).member).lanes
        for _ in range(parts):
            episodes = [Episode(pid, 1, 0)] * scheduler.offer(lane).message.evaluation.episodes
            scheduler.complete(lane, Chunk(version=0, steps=1, columns=0, episodes=episodes))
        scheduler.offer(lane)
        if crashes:
            run.membership.note_exit(Exit("evaluator", pid, "crashed", "was killed by SIGSEGV"))
    return queue.take()


def test_an_evaluation_that_crashed_goes_on_episode_by_episode():
    played = evaluation_after([(0, True), (1, True), (2, False)])
    assert (played.returns, played.crashed_episodes) == ((1, 2, 2), 2)


def test_an_evaluator_that_is_only_replaced_has_crashed_no_episode():
    played = evaluation_after([(0, False), (1, False)])
    assert (played.returns, played.crashed_episodes) == ((1, 1, 1), 0)


@given(
    st.integers(1, 12),
    st.lists(st.tuples(st.sampled_from(["join", "ready", "leave", "crash", "wait"]), st.integers(0, 4)), max_size=40),
)
def test_shared_envs_spread_evenly_without_ever_being_open_twice(total, events):
    run, hosts = Run(envs=total, cluster=AS_THEY_COME), {}
    welcomes, open_envs = {}, {}  # what each worker's process was last told, and has open

    def is_member(name):
        return name in welcomes and welcomes[name].member in run.members.by_id

    def act(event, name):
        if event == "join" and not is_member(name):
            welcomes[name] = run.join(name, hosts.setdefault(name, f"host-{len(run.said)}-{name}"), pid=len(run.said))
            open_envs[name] = open_envs.get(name, set()) | set(envs_in(welcomes[name]))
        elif event == "ready" and is_member(name):
            open_envs[name] = set(envs_in(welcomes[name]))
            run.membership.note_ready(run.membership.member(welcomes[name].member))
        elif event == "crash" and is_member(name):
            member = run.membership.member(welcomes[name].member)
            run.membership.note_progress(member)
            run.beat(hosts[name], name, exits=[pb.Exit(name=name, pid=member.pid, kind="crashed")])
            del open_envs[name]
        elif event == "leave" and name in hosts:
            run.beat(hosts.pop(name), name, leaving=True)
            open_envs.pop(name, None)
        elif event == "wait":
            for other, host in hosts.items():
                run.beat(host, other)
            run.wait(1, needs_spaces=False)
        assert sum(map(len, open_envs.values())) == len(set().union(*open_envs.values()))

    for event, number in events:
        act(event, f"worker-{number}")
    for _ in range(4):
        for event in ("join", "ready", "wait"):
            for name in list(hosts):
                act(event, name)
    if hosts:
        counts = [len(open_envs[name]) for name in hosts]
        assert (sum(counts), max(counts) - min(counts) <= 1, all(map(is_member, hosts))) == (total, True, True)


def test_before_any_sampling_only_a_lost_env_gets_new_seeds():
    run = Run(envs=4, cluster=AS_THEY_COME)
    assert envs_in(run.join_and_prepare("first", "a")) == [0, 1, 2, 3]
    assert envs_in(run.join("second", "b")) == [], "the first still has them open"
    run.wait(1)
    first = run.join_and_prepare("first", "a")
    run.wait(1)
    second = run.join_and_prepare("second", "b")
    assert [(envs_in(w), generations_in(w)) for w in (first, second)] == [([0, 1], [0, 0]), ([2, 3], [0, 0])]
    run.beat("b", "second", exits=[pb.Exit(name="second", pid=1, kind="crashed")])
    assert generations_in(run.join("second", "b", pid=2)) == [1, 1]


def test_the_envs_of_a_planned_worker_go_to_the_others_only_at_the_deadline():
    run = Run(envs=4, workers=2, cluster=AS_THEY_COME)
    assert envs_in(run.join_and_prepare("first", "a")) == [0, 1]
    for _ in range(62):
        assert run.membership.has_assembled() == ("going on without 1 more worker" in run.said)
        run.beat("a", "first")
        run.wait(1, needs_spaces=False)
    assert envs_in(run.join("first", "a")) == [0, 1, 2, 3]
