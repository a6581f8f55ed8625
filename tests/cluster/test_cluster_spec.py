import json
import os
import re

import pytest
from pods import manifests, objects, pods

import tfdist
from tfdist.cli import parsers
from tfdist.cluster import spec
from tfdist.cluster.launch.role import about_unused_tf_config, find_role
from tfdist.cluster.processes import resources
from tfdist.config.sections import ClusterSettings
from tfdist.training.devices import choose_device


def role(cluster, job, index=0, **listed):
    text = json.dumps({"cluster": cluster, "task": {"type": job, "index": index}, "environment": "cloud"})
    task, found = find_role(text, ClusterSettings(**listed))
    return task, {job: tasks and list(tasks) for job, tasks in found if tasks is not None}


def test_a_full_tf_config_is_read_as_it_stands():
    cluster = {"chief": ["c:1"], "ps": ["p:1", "q:1"], "worker": ["w:1"], "evaluator": ["e:1"]}
    assert role(cluster, "ps", 1) == (spec.Task("ps", 1, address="q:1"), cluster)


def test_with_no_chief_listed_master_or_worker_0_is_the_chief():
    assert role({"master": ["m:1"], "worker": ["w:1"]}, "master")[0].job == "chief"
    assert role({"worker": ["a:1", "b:1"]}, "worker", 0) == (spec.Task("chief"), {"chief": ["a:1"], "worker": ["b:1"]})
    assert role({"worker": ["a:1", "b:1"]}, "worker", 1)[0] == spec.Task("worker", 0)


def test_with_dynamic_workers_the_config_fills_in_what_kubeflow_leaves_out():
    listed = {"chief": "c:1", "ps": ["p:1", "q:1"]}
    task, cluster = role({"worker": {"3": "w:1"}, "ps": None}, "worker", 3, **listed)
    assert (task.name, cluster["chief"]) == ("worker-3", ["c:1"])
    assert role({"worker": {}, "ps": []}, "chief", **listed)[1] == {
        "chief": ["c:1"],
        "ps": ["p:1", "q:1"],
        "worker": (),
    }
    assert role({"worker": {}, "ps": ["q:1"]}, "ps", 1, **listed)[0].address == "q:1"
    with pytest.raises(tfdist.ConfigError, match=r"cluster\.chief"):
        role({"worker": {"3": "w:1"}, "ps": None}, "worker", 3)
    with pytest.raises(tfdist.ConfigError, match="ps-1 is not in the cluster"):
        role({"worker": {}, "ps": ["q:1"]}, "ps", 1, chief="c:1")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "--job"),
        ("{", "TF_CONFIG cannot be read"),
        ("[1]", "TF_CONFIG cannot be read"),
        ('{"task": {"type": "wroker"}}', "did you mean 'worker'"),
        ('{"task": {"type": "worker", "index": -1}}', "index"),
        ('{"cluster": {"chief": ["nowhere"]}, "task": {"type": "chief"}}', "HOST:PORT"),
    ],
)
def test_a_bad_tf_config_is_refused_with_the_fix(text, said):
    with pytest.raises(tfdist.ConfigError, match=said):
        find_role(text, ClusterSettings())


@pytest.mark.parametrize("text", [None, " ", '{"task": {"type": "chief"}}', '{"cluster": {"chief": ["c:1"]}}'])
def test_a_tf_config_that_describes_no_other_cluster_gets_no_warning(text):
    assert about_unused_tf_config(text, ClusterSettings(chief="c:1")) is None


@pytest.mark.parametrize("text", ["{", '{"cluster": {"worker": ["w:1"]}, "task": {"type": "worker", "index": 0}}'])
def test_a_chief_says_that_it_does_not_use_tf_config(text, monkeypatch, capfd):
    monkeypatch.setenv("TF_CONFIG", text)
    with tfdist.Chief(env="CartPole-v1", model={"hidden": []}, workers=0, inference="tensorflow"):
        assert re.search(r"TF_CONFIG.* not use", capfd.readouterr().err)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box",
            "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000",
        },
        {
            "proc/self/cgroup": "4:cpu,cpuacct:/gone",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_a_cpu_quota_limits_the_parallelism(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(resources, "ROOT", tmp_path)
    resources.tune_tensorflow()
    assert len(spec.place(tfdist.Config(env="X")).tasks("worker")) == 3
    assert os.environ["TF_NUM_INTRAOP_THREADS"] == os.environ["TF_NUM_INTEROP_THREADS"] == "3"


def test_a_list_of_envs_sets_their_number():
    placement = spec.place(tfdist.Config(env=["A"] * 5, workers=2))
    assert [placement.envs[task] for task in placement.tasks("worker")] == [3, 2]


def test_a_live_trainer_as_a_tfjob_finds_its_role_though_kubeflow_gives_it_no_tf_config():
    spaces = [f"{name}_space={{type: Discrete, n: 2}}" for name in ("observation", "action")]
    ((_, pod, _, env),) = pods(objects(manifests(*spaces, "--image=i", "--kind=tfjob")))
    arguments = parsers()[1]["task"].parse_intermixed_args(pod["containers"][0]["command"][2:])
    task, _ = find_role(env.get("TF_CONFIG"), ClusterSettings(chief="live-chief-0:2222"), arguments.job)
    assert (env, task) == ({}, spec.Task("chief"))


def test_a_chief_whose_pod_asked_for_gpus_that_are_missing_fails_with_the_image_build(monkeypatch):
    (_, chief, _, _), *_ = pods(objects(manifests("env=CartPole-v1", "--image=i", "--gpus=99")))
    for variable in chief["containers"][0]["env"]:
        if variable["name"] == "TFDIST_GPUS":
            monkeypatch.setenv(variable["name"], variable["value"])
    with pytest.raises(tfdist.ConfigError, match=r"asked for 99.*tensorflow\[and-cuda\]"):
        choose_device(tfdist.Config(env="A"))


def test_any_namespace_may_scrape_the_metrics_but_reach_no_other_port():
    items = objects(manifests("env=CartPole-v1", "metrics_port=9090", "--image=i"))
    rules = [rule for item in items if item["kind"] == "NetworkPolicy" for rule in item["spec"]["ingress"]]
    assert [rule["ports"] for rule in rules if "namespaceSelector" in rule["from"][0]] == [[{"port": 9090}]]


@pytest.fixture(scope="module")
def tfjob():
    return objects(manifests("env=CartPole-v1", "sweep.space.algorithm.epochs=[1, 2]", "--image=i", "--kind=tfjob"))


def test_a_tfjob_outlives_a_failed_worker(tfjob):
    assert tfjob[-1]["spec"]["tfReplicaSpecs"]["Worker"]["restartPolicy"] == "OnFailure"


def test_a_tfjob_has_no_sidecar(tfjob):
    annotations = [one["template"]["metadata"]["annotations"] for one in tfjob[-1]["spec"]["tfReplicaSpecs"].values()]
    assert {one["sidecar.istio.io/inject"] for one in annotations} == {"false"}


def test_a_tfjob_carries_its_sweep(tfjob):
    assert "algorithm.epochs:" in tfjob[0]["data"]["config.yaml"]
