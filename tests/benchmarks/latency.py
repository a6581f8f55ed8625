"""Times `Agent.act` and `tfdist serve` while they train, beside an empty handler, and two libraries' `predict`.

python tests/benchmarks/latency.py [--alone]
"""

import contextlib
import http.client
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from trial import python_for

sys.path.append(str(Path(__file__).parents[1] / "support"))
from processes import ROOT, Command, free_address, tfdist_command
from traffic import answers, request

SECONDS, MOST_SECONDS, PAUSE = 20, 180, 0.0003
PEER = """
import time, numpy as np
{setup}
observation, times = np.zeros((1, 4), np.float32), []
for _ in range({calls}):
    start = time.perf_counter()
    {call}
    times.append(time.perf_counter() - start)
print(*times[10:])
"""
KERAS = PEER.format(
    setup="import keras; model = keras.Sequential([keras.layers.Dense(n, 'tanh') for n in (64, 64, 2)])",
    calls=110,
    call="model.predict(observation, verbose=0)",
)
SB3 = PEER.format(
    setup="import torch, stable_baselines3 as s; torch.set_num_threads(1); model = s.PPO('MlpPolicy', 'CartPole-v1')",
    calls=3000,
    call="model.predict(observation[0])",
)


def show(name, seconds):
    median, p99, most = 1e6 * np.percentile(seconds, [50, 99, 100])
    print(f"{name:38} {len(seconds):7,} calls  median {median:9,.0f} us  p99 {p99:9,.0f} us  max {most:9,.0f} us")


def time_agent(agent, seconds):
    observations, rows, end = (
        np.random.default_rng(0).uniform(-1, 1, (1000, 4)).astype(np.float32),
        [],
        time.time() + seconds,
    )
    while time.time() < end:
        observation = observations[len(rows) % 1000]
        start = time.perf_counter()
        decision = agent.act(observation)
        rows.append((time.perf_counter() - start, decision.policy_version or 0))
        agent.reward(decision.id, float(decision.action == (observation[0] > 0)))
        until = time.perf_counter() + PAUSE
        while time.perf_counter() < until:  # the rest of a request's work
            pass
    return np.array(rows).T


def serve_until(agent, key, version):
    for _ in range(MOST_SECONDS):
        if (agent.stats()[key] or 0) >= version:
            return
        time_agent(agent, 1)
    sys.exit(f"{key} did not reach {version} in {MOST_SECONDS} s: {agent.stats()}")


async def empty_handler(request):
    from starlette.responses import JSONResponse

    await request.json()
    return JSONResponse({})


def empty_app():
    from starlette.applications import Starlette
    from starlette.routing import Route

    return Starlette(routes=[Route(path, empty_handler, methods=["POST"]) for path in ("/act", "/reward")])


def time_server(address, calls):
    """Times /act on a connection that stays open, and rewards each decision."""
    times = []
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        for observation in np.random.default_rng().uniform(-1, 1, (calls, 4)).tolist():
            body = json.dumps({"observation": observation}).encode()
            start = time.perf_counter()
            _, decision = request(address, "/act", body, "key", connection)
            times.append(time.perf_counter() - start)
            reward = float(decision.get("action") == (observation[0] > 0))
            request(address, "/reward", {"id": decision.get("id"), "reward": reward}, "key", connection)
    return times


def compare_servers():
    ours, theirs = (free_address().replace("localhost", "127.0.0.1") for _ in range(2))
    uvicorn = [sys.executable, "-m", "uvicorn", "--factory", "latency:empty_app", "--port", theirs.partition(":")[2]]
    uvicorn += ["--app-dir", Path(__file__).parent, "--no-access-log", "--no-proxy-headers", "--no-server-header"]
    words = ["serve", ROOT / "configs/serve-cartpole.yaml", "--address", ours]
    with (
        tempfile.TemporaryDirectory() as folder,
        Command(uvicorn, folder) as empty,
        tfdist_command(*words, folder=folder, env={"TFDIST_SERVE_KEY": "key"}) as server,
    ):
        empty.until(lambda: answers(theirs), "it listened")
        server.until(lambda: answers(ours), "it listened")
        while (request(ours, "/stats", key="key")[1]["policy_version"] or 0) < 2:
            time_server(ours, 100)
        rounds = [(time_server(ours, 500), time_server(theirs, 500)) for _ in range(20)]
    for name, times in zip(
        ("tfdist serve, while training", "an empty handler"), zip(*rounds, strict=True), strict=True
    ):
        show(name, np.concatenate(times))


def main():
    from gymnasium.spaces import Box, Discrete

    import tfdist

    settings = {"observation_space": Box(-1, 1, (4,)), "action_space": Discrete(2), "algorithm": {"batch_steps": 512}}
    with tempfile.TemporaryDirectory() as directory, tfdist.Agent.local(**settings, directory=directory) as agent:
        serve_until(agent, "policy_version", 2)
        times, versions = time_agent(agent, SECONDS)
    show("tfdist act, while training", times)
    show("  the first call of each new version", times[1:][np.diff(versions) > 0])
    with tempfile.TemporaryDirectory() as directory:
        more = {"deployment": "gated", "record": f"{directory}/record", "directory": f"{directory}/run"}
        with tfdist.Agent.local(**settings, **more) as agent:
            serve_until(agent, "promoted_version", 1)
            show("  with the gate and a record", time_agent(agent, SECONDS)[0])
    compare_servers()
    if "--alone" in sys.argv:
        return
    for name, python, code in (
        ("Stable-Baselines3 predict", python_for("sb3"), SB3),
        ("Keras predict", sys.executable, KERAS),
    ):
        show(name, np.float64(subprocess.run([python, "-c", code], capture_output=True, check=True).stdout.split()))


if __name__ == "__main__":
    main()
