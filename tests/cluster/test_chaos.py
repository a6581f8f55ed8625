from chaos import CARTPOLE, Cluster
from network import Network


def test_training_goes_on_through_a_few_faults(tmp_path):
    with Network(tmp_path) as network:
        small = {"model": {"hidden": [4]}, "xla": False, "inference": "tensorflow"}
        cluster = Cluster(network, tmp_path, CARTPOLE | small)
        crashes = [("crash", "worker-0"), ("crash_relay", "worker-1"), ("crash", "ps")]
        cluster.suffer([*crashes, ("partition", "worker-1"), ("freeze", "chief")])
        assert "Resuming from step" in cluster.finish(2048)
    log = (cluster.run / "logs/chief.log").read_text()
    assert "worker-1 on worker-1 has been silent for 4 s" in log
    assert "worker-1 on worker-1 lost its host's relay" in log
    assert log.count("steps were lost") >= 4
