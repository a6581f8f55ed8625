"""The code of docs/several-agents.md, on the envs that it names."""

import numpy as np
import pettingzoo
from in_process import code_in

import tfdist


def test_a_person_can_play_a_policy_that_remote_workers_have_trained(tmp_path, monkeypatch):
    from processes import free_address, tfdist_command

    monkeypatch.chdir(tmp_path)
    cluster = {"chief": free_address(), "worker": []}
    with tfdist_command("worker", cluster["chief"], "--processes=2", folder=tmp_path) as worker:
        tfdist.train(
            env="classic/tictactoe-v3", self_play=True, steps=8192, cluster=cluster, directory="runs/tictactoe"
        )
        worker.succeeds()
    moves = []

    def ask_for_a_move(observation):
        moves.append(np.flatnonzero(observation["action_mask"])[0])
        return moves[-1]

    names = {"tfdist": tfdist, "pettingzoo": pettingzoo, "ask_for_a_move": ask_for_a_move}
    exec(code_in("docs/several-agents.md", "agent_iter"), names)
    assert (len(moves) >= 2, names["terminated"]) == (True, True)


def test_a_loop_of_ones_own_moves_each_policy(tf):
    import keras

    def my_loss(batch, log_probs, values):
        return tf.reduce_mean(tf.square(values - batch.rewards) - log_probs * batch.rewards)

    names = {"tfdist": tfdist, "tf": tf, "keras": keras, "my_loss": my_loss}
    exec(code_in("docs/several-agents.md", "optimizers").replace("100_000", "4096"), names)
    assert {name: int(one.iterations) for name, one in names["optimizers"].items()} == {"speaker": 2, "listener": 2}
