"""A user's script: envs with the habits that real ones have, played by workers and then in its own process.

    python -X utf8 habits.py START_METHOD WORKERS --wage 5

It prints one line of JSON, with both sets of transitions for each habit.
"""

import argparse
import asyncio
import atexit
import collections
import concurrent.futures
import dataclasses
import decimal
import json
import logging
import multiprocessing
import os
import pickle
import queue
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

HABITS = {}


def triple(number):
    return 3 * number


def sleep_until_ended(ready):
    ready.set()
    time.sleep(60)


@dataclasses.dataclass
class Seen:
    found: float
    noise: float


class Habit(gymnasium.Env):
    """An env that observes the result of `find` for each action, and one random number that follows from its seed."""

    observation_space = Dict(found=Box(-np.inf, np.inf, ()), noise=Box(0, 1, ()))
    action_space = Box(-1, 1, (1,))

    def __init_subclass__(cls):
        HABITS[cls.__name__] = cls

    def reset(self, *, seed=None, options=None):
        super().reset(seed=options["seed"] if options else seed)
        self.age = 0
        return self.show(0.0), {}

    def step(self, action):
        self.age += 1
        found = self.find(float(action[0]))
        return self.show(found), found, self.age == 3, False, {"found": found}

    def show(self, found):
        return {"found": found, "noise": self.np_random.random()}

    def find(self, number):
        return number


class Thread(Habit):
    def __init__(self):
        self.asked, self.answered = queue.Queue(), queue.Queue()
        threading.Thread(target=self.serve).start()

    def serve(self):
        for number in iter(self.asked.get, None):
            self.answered.put(triple(number))

    def find(self, number):
        self.asked.put(number)
        return self.answered.get()

    def close(self):
        self.asked.put(None)


class Asyncio(Habit):
    async def ask(self, number):
        program = await asyncio.create_subprocess_exec("echo", str(number), stdout=subprocess.PIPE)
        return float((await program.communicate())[0])

    def find(self, number):
        return asyncio.run(self.ask(number))


class Pipe(Habit):
    def __init__(self):
        self.cat = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)

    def find(self, number):
        print(number, file=self.cat.stdin)
        return float(self.cat.stdout.readline())

    def close(self):
        self.cat.kill()
        self.cat.wait()


class Shell(Habit):
    def find(self, number):
        return os.system("exit 3") + subprocess.run("kill -TERM $$; sleep 9", shell=True).returncode


class Socket(Habit):
    def find(self, number):
        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
            client.sendall(b"7")
            with server.accept()[0] as accepted:
                return int(accepted.recv(1))


class ForkPool(Habit):
    method = "fork"

    def __init__(self):
        self.pool = multiprocessing.get_context(self.method).Pool(1)

    def find(self, number):
        return self.pool.apply_async(triple, [number]).get(60)

    def close(self):
        self.pool.terminate()


class SpawnPool(ForkPool):
    method = "spawn"


class Executor(Habit):
    def find(self, number):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(triple, number).result()


class TerminatesAChild(Habit):
    def find(self, number):
        context = multiprocessing.get_context("fork")
        child = context.Process(target=sleep_until_ended, args=[ready := context.Event()])
        child.start()
        ready.wait()
        child.terminate()
        child.join()
        return child.exitcode


class ForksAndExits(Habit):
    def find(self, number):
        if not (pid := os.fork()):
            sys.exit(4)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


class StartMethod(Habit):
    def find(self, number):
        return len(multiprocessing.get_start_method()) + multiprocessing.current_process().authkey[0]


class Alarm(Habit):
    def find(self, number):
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        try:
            time.sleep(30)
        except ZeroDivisionError:
            return 1


class OwnSigterm(Habit):
    def __init__(self):
        signal.signal(signal.SIGTERM, lambda *_: None)


class Arguments(Habit):
    def find(self, number):
        parser = argparse.ArgumentParser()
        parser.add_argument("--wage", type=float, default=1)
        return parser.parse_known_args()[0].wage


class Environment(Habit):
    def find(self, number):
        return int(os.environ["SET_BY_THE_SCRIPT"]) + len(Path(sys.modules["__main__"].__file__).name)


class InterpreterState(Habit):
    def find(self, number):
        return sys.getrecursionlimit() + len(sys._xoptions) / 2 + (np.geterr()["under"] == "warn") / 4


class Logging(Habit):
    def find(self, number):
        log = logging.getLogger("simulator")
        log.debug("the simulator has stepped")
        return log.isEnabledFor(logging.DEBUG) + 2 * logging.root.isEnabledFor(logging.INFO)


class Files(Habit):
    def __init__(self):
        self.prices = sqlite3.connect("prices.db")

    def find(self, number):
        return self.prices.execute("pragma user_version").fetchone()[0]


class Pickles(Habit):
    def find(self, number):
        return pickle.loads(pickle.dumps(Seen(number, 0))).found


class Dataclasses(Habit):
    def step(self, action):
        seen, reward, *ends, _ = super().step(action)
        return Seen(**seen), decimal.Decimal(reward), *ends, Seen(**seen)


class NamedTuples(Habit):
    def step(self, action):
        seen, reward, *ends, _ = super().step(action)
        both = collections.namedtuple("Both", seen)(**seen)
        return both, np.array([reward]), *map(np.bool_, ends), both


class Pandas(Habit):
    def step(self, action):
        import pandas

        seen, reward, *ends, info = super().step(action)
        return pandas.DataFrame([seen]).iloc[0], pandas.Series([reward]), *ends, pandas.Series(info)


class ReusesItsArrays(Habit):
    def __init__(self):
        self.seen = {"found": np.zeros(()), "noise": np.zeros(())}

    def step(self, action):
        seen, *rest = super().step(action)
        action *= 0
        for key, value in seen.items():
            self.seen[key][...] = value
        return self.seen, *rest


class Keras(Habit):
    def find(self, number):
        from tensorflow.keras.layers import Dense

        return float(Dense(1, kernel_initializer="ones")(np.float32([[number, 2]]))[0, 0])


class Talks(Habit):
    def find(self, number):
        print("\N{SNOWMAN}", file=sys.stderr)
        os.write(1, b"\xff\n")
        return len(sys.stdin.read())


class Atexit(Habit):
    def __init__(self):
        atexit.register(Path(f"atexit-{os.getpid()}").absolute().touch)


class ChangesDirectory(Habit):
    def find(self, number):
        os.chdir(tempfile.gettempdir())
        return len(os.getcwd())


def number(value):
    return float(np.float32(np.asarray(value, float).item()))


def field(values, key):
    return number(values[key] if hasattr(values, "keys") else getattr(values, key))


def alone(habit, actions):
    env = habit()
    env.reset(options={"seed": 1})
    steps = []
    for action in actions:
        seen, reward, terminated, _, info = env.step(np.clip(action, -1, 1))
        steps.append([field(seen, "found"), field(seen, "noise"), number(reward), bool(terminated)])
    env.close()
    return [*steps, field(info, "found")]


if __name__ == "__main__":
    import tfdist

    class Endings(tfdist.Callback):
        def on_episode(self, episode):
            infos[episode.env_index] = episode.info

    os.environ["SET_BY_THE_SCRIPT"] = "11"
    multiprocessing.set_start_method("forkserver")
    logging.root.setLevel(logging.INFO)
    logging.getLogger("simulator").setLevel(logging.DEBUG)
    np.seterr(under="warn")
    sys.setrecursionlimit(4321)
    sqlite3.connect("prices.db").execute("pragma user_version = 13").connection.close()
    infos, results, names = {}, {}, list(HABITS)
    settings = {"start_method": sys.argv[1], "workers": sys.argv[2], "directory": "run", "callbacks": [Endings()]}
    with tfdist.Chief(env=list(HABITS.values()), model={"hidden": [2]}, inference="tensorflow", **settings) as chief:
        episodes = chief.episodes(len(names), reset_options={"seed": 1})
    for episode in sorted(episodes, key=lambda episode: episode.env_indices):
        seen, index = episode.next_observations, int(episode.env_indices)
        steps = np.stack([seen["found"], seen["noise"], episode.rewards, episode.terminated], 1).tolist()
        worker = [*steps, number(infos[index]["found"])]
        results[names[index]] = {"worker": worker, "alone": alone(HABITS[names[index]], episode.actions)}
    print("RESULTS", json.dumps(results))
