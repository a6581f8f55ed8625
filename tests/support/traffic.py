"""A service under load: threads that ask an agent about cues, and reward its answers late and out of order."""

import http.client
import json
import random
import threading
import time
from collections import deque

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.store.checkpoints import read_latest

SPACES = {"observation_space": Box(-1, 1, (1,)), "action_space": Discrete(3)}


class Traffic:
    """The right action is 0 for the cue -1, and 1 for the cue 1. Action 2 is always masked."""

    def __init__(self, agent, threads=8, continuous=False):
        self._agent, self._stopping, self._continuous = agent, threading.Event(), continuous
        self.failures, self.recent = [], deque(maxlen=300)
        self._threads = [threading.Thread(target=self._serve, args=(number,)) for number in range(threads)]

    def _serve(self, number):
        choices, unpaid = random.Random(number), []
        while not self._stopping.is_set():
            try:
                cue, stream = choices.choice([-1, 1]), f"client-{number}" if number % 2 else None
                decision = self._agent.act(
                    np.float32([cue]), stream=stream, mask=None if self._continuous else [1, 1, 0]
                )
                assert self._continuous or decision.action != 2
                reward = (
                    1 - abs(decision.action[0] - cue / 2) if self._continuous else float(decision.action == (cue > 0))
                )
                self.recent.append((reward, decision.policy_version))
                unpaid.append((decision.id, reward))
                if len(unpaid) > 5:
                    assert self._agent.reward(*unpaid.pop(choices.randrange(len(unpaid)) // 2))
            except Exception as error:
                self.failures.append(error)
            time.sleep(0.01)

    @property
    def score(self):
        return np.mean([reward for reward, _ in list(self.recent)]) if len(self.recent) == 300 else 0

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        for thread in self._threads:
            thread.join()


def handed_over(state):
    """The decisions whose streams may yet go on at another agent."""
    return pb.Packet.FromString(state["inbox/ledger/waiting"].tobytes()).copies


def replayed(run):
    """The observations of the transitions in the last checkpoint's replay, and of those that wait for it."""
    state = read_latest(run / "checkpoints", pytest.fail).state
    waiting = state["inbox/frame0"].ravel().tolist() if "inbox/frame0" in state else []
    waiting += [np.frombuffer(copy.frame, np.float32, 1)[0] for copy in handed_over(state)]
    return state["replay/frame0"][state["replay/priority"] > 0].ravel().tolist() + waiting


def request(address, path, body=None, key="", connection=None):
    """Returns the status and the JSON of a reply. Unless given a connection, it makes one, so any worker may answer."""
    own = connection or http.client.HTTPConnection(address, timeout=120)
    data = body if body is None or isinstance(body, bytes) else json.dumps(body)
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    try:
        own.request("GET" if body is None else "POST", path, data, headers)
        reply = own.getresponse()
        return reply.status, json.loads(reply.read())
    finally:
        if not connection:
            own.close()


def answers(address, path="/healthz"):
    try:
        return request(address, path)
    except json.JSONDecodeError:
        return True
    except OSError:
        return None
