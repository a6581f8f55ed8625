"""Tiny envs whose values and best policies are known, and one that misbehaves on command."""

import ctypes
import os
import random
import signal
import subprocess
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Steady(gymnasium.Env):
    """Pays 1 a step and shows how far the episode has got. It ends by `ending` after `length` steps, or never."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, length=4, ending="terminated", visible=True):
        self.length, self.ending, self.visible = length, ending, visible

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._observe(), {}

    def step(self, action):
        self.age += 1
        over = self.age == self.length
        return self._observe(), 1.0, over and self.ending == "terminated", over and self.ending == "truncated", {}

    def _observe(self):
        return np.array([min(self.age / self.length, 1) * self.visible], np.float32)


class Match(gymnasium.Env):
    """Shows one of two cues, and pays 1 for the action that matches it. An episode is `length` cues."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def __init__(self, length=5):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._cue(), {}

    def step(self, action):
        self.age += 1
        reward = float(action == self.cue)
        return self._cue(), reward, self.age == self.length, False, {"hit": reward}

    def _cue(self):
        self.cue = self.np_random.integers(2)
        return np.array([2 * self.cue - 1], np.float32)


class Puppet(gymnasium.Env):
    """Does what a file in `folder` is named for, once. It shows its index, pid, age and the global generators."""

    observation_space, action_space = Box(-np.inf, np.inf, (6,)), Discrete(2)
    INDEX, PID, AGE, LEVEL, PYTHON_RANDOM, NUMPY_RANDOM = range(6)

    def __init__(self, folder, env_index, length=8, start_seconds=0):
        self.folder, self.index, self.length = Path(folder), env_index, length
        time.sleep(start_seconds)
        (self.folder / f"made-{env_index}-{os.getpid()}").touch()

    def reset(self, *, seed=None, options=None):
        self.age, self.level = 0, (options or {}).get("level", 0)
        return self._observe(), {}

    def step(self, action):
        self.age += 1
        if (self.folder / "slow").exists():
            time.sleep(1)
        if self._told("segfault") or (self.folder / "always-segfault").exists():
            ctypes.string_at(0)
        if self._told("hang"):
            self.wait_for_a_licence_that_never_comes()
        if self._told("disconnect"):
            raise ConnectionResetError("the simulator hung up")
        if self._told("shout"):
            for _ in range(30):
                print("!" * 10**6)
                time.sleep(0.02)
        if self._told("raise"):
            raise OverflowError("the tank is full")
        return self._observe(), 1.0, self.age >= self.length + self.level, False, {}

    def wait_for_a_licence_that_never_comes(self):
        ctypes.PyDLL(None).sleep(10_000)  # with the GIL held, as a simulator in C would

    def _told(self, command):
        try:
            (self.folder / command).unlink()
        except FileNotFoundError:
            return False
        return True

    def _observe(self):
        return np.array([self.index, os.getpid(), self.age, self.level, random.random(), np.random.random()])


class Brittle(Puppet):
    """It can also crash in `close`, or each time that it is given the first seed that it ever had."""

    metadata = {"render_fps": 2}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        if (curse := self.folder / "cursed-seed").exists() and curse.read_text() in ("", str(seed)):
            curse.write_text(str(seed))
            ctypes.string_at(0)
        return super().reset(seed=seed, options=options)

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)

    def close(self):
        if self._told("segfault-in-close"):
            ctypes.string_at(0)


class Scripted(gymnasium.Env):
    """Returns the given results of `step`, one after another."""

    def __init__(self, observation_space, first, steps, action_space=None, first_info=None):
        self.observation_space, self.action_space = observation_space, action_space or Discrete(2)
        self.first, self.steps, self.first_info = first, list(steps), first_info or {}

    def reset(self, *, seed=None, options=None):
        return self.first, self.first_info

    def step(self, action):
        return self.steps.pop(0)


class Noisy(Match):
    """Its rewards depend on both global generators."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + random.random() + np.random.random(), *rest


class Endless(Match):
    def step(self, action):
        return self._cue(), 1.0, False, False, {}


class Push(Match):
    """The best action is the cue's own value, and 3 in the second dimension."""

    action_space = Box(np.float32([-2, 0]), np.float32([2, 4]))

    def step(self, action):
        reward = 1 - np.abs(action - [2 * self.cue - 1, 3]).mean()
        observation, _, *rest = super().step(0)
        return observation, reward, *rest


class Sluggish(Push):
    def __init__(self, seconds=0.04):
        super().__init__()
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


class Recall(gymnasium.Env):
    """Shows a cue, then two blanks, and pays 1 for naming it. Action 2 is illegal at the end."""

    observation_space, action_space = Box(-1, 1, (2,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.cue = 0, self.np_random.integers(2)
        return [2 * self.cue - 1, 0], {"action_mask": [1, 1, 1]}

    def step(self, action):
        self.age += 1
        assert not (self.age == 3 and action == 2)
        over = self.age == 3
        return [0, self.age / 3], float(over and action == self.cue), over, False, {"action_mask": [1, 1, self.age < 2]}


class Cued(gymnasium.Env):
    """One step: shows one of two observations, and pays for nearness to the action that goes with it."""

    def __init__(self, observation_space, observations, action_space, actions):
        self.observation_space, self.action_space = observation_space, action_space
        self.observations, self.actions = observations, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        return self.observations[self.cue], {}

    def step(self, action):
        assert self.action_space.contains(action), action
        given, best = (gymnasium.spaces.flatten(self.action_space, one) for one in (action, self.actions[self.cue]))
        return self.observations[self.cue], -np.abs(np.float64(given) - best).sum(), True, False, {}


class Gated(Match):
    """Does not step until the file `gate` exists."""

    def __init__(self, gate):
        super().__init__()
        self.gate = Path(gate)

    def step(self, action):
        while not self.gate.exists():
            time.sleep(0.1)
        return super().step(action)


class Drowsy(Match):
    def step(self, action):
        time.sleep(0.002)
        return super().step(action)


class Homebound(Puppet):
    """Fails unless it is used in the thread that made it. Env 0 waits for as long as the file `gate` exists."""

    def __init__(self, folder, env_index):
        super().__init__(folder, env_index)
        self.thread = threading.get_ident()

    def step(self, action):
        assert threading.get_ident() == self.thread
        while self.index == 0 and (self.folder / "gate").exists():
            time.sleep(0.01)
        if self._told("sleep"):
            self.wait_for_a_reply_that_never_comes()
        time.sleep(0.01)
        return super().step(action)

    def wait_for_a_reply_that_never_comes(self):
        time.sleep(10_000)

    def close(self):
        if threading.get_ident() == self.thread:
            (self.folder / f"closed-{self.index}").touch()


class Unmasked(Steady):
    observation_space, action_space = Recall.observation_space, Recall.action_space

    def _observe(self):
        return [0, 0]


class Closer(Match):
    """Takes `seconds[env_index]` to close, and leaves a file once it has. With `deaf`, no signal interrupts that."""

    def __init__(self, folder, env_index, seconds=(), deaf=False):
        super().__init__()
        self.path, self.deaf = Path(folder, f"closed-{env_index}"), deaf
        self.seconds = seconds[env_index] if env_index < len(seconds) else 0

    def close(self):
        if self.deaf:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        time.sleep(self.seconds)  # which raises for a negative number
        self.path.touch()


class Flaky(gymnasium.Env):
    """Shows its life and age. Its n-th life fails at step `fails_at[n]`: 0 is its reset, and -1 its making."""

    observation_space, action_space = Box(0, 99, (2,)), Discrete(2)

    def __init__(self, lives, fails_at=(), length=4):
        self.life, self.length, self.lives = len(lives), length, lives
        self.fails_at = fails_at[self.life] if self.life < len(fails_at) else None
        lives.append("open")
        self._maybe_fail(-1)

    def reset(self, *, seed=None, options=None):
        self.age = 0
        self._maybe_fail(0)
        return np.float32([self.life, 0]), {}

    def step(self, action):
        self.age += 1
        self._maybe_fail(self.age)
        return np.float32([self.life, self.age]), 1.0, self.age == self.length, False, {}

    def _maybe_fail(self, moment):
        if moment == self.fails_at:
            raise BrokenPipeError("the simulator has gone")

    def close(self):
        self.lives[self.life] = "closed"


class StartsASimulator(Closer):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.path.with_name("simulator").write_text(str(subprocess.Popen(["sleep", "999"]).pid))
        return super().reset(seed=seed)


class Graded(gymnasium.Env):
    """Shows its `level` now, and as it was at the last reset. An episode is four steps."""

    observation_space, action_space = Box(0, 99, (2,)), Discrete(2)
    LEVEL, LEVEL_AT_RESET = range(2)
    _level = 0

    @property
    def level(self):
        return self._level

    @level.setter
    def level(self, value):
        if value < 0:
            raise ValueError("a level is at least 0")
        self._level = value

    def reset(self, *, seed=None, options=None):
        self.age, self.first_level = 0, self.level
        return np.array([self.level, self.first_level], np.float32), {}

    def step(self, action):
        self.age += 1
        return np.array([self.level, self.first_level], np.float32), 1.0, self.age == 4, False, {"level": self.level}


class BitFlip(gymnasium.Env):
    """Pays -1 a step until its bits are the goal's (Andrychowicz et al., 2017). Flipping bit 0 costs `toll` more."""

    def __init__(self, bits=8, toll=0.0):
        self.bits, self.toll, self.action_space = bits, toll, Discrete(bits)
        self.observation_space = Dict(achieved_goal=Box(0, 1, (bits,)), desired_goal=Box(0, 1, (bits,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, (self.state, self.goal) = 0, self.np_random.integers(2, size=(2, self.bits)).astype(np.float32)
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal}, {}

    def step(self, action):
        self.age, self.state[action] = self.age + 1, 1 - self.state[action]
        solved = self.compute_terminated(self.state, self.goal, {})
        info = {"is_success": solved, "flipped": int(action)}
        reward = self.compute_reward(self.state, self.goal, info) - self.toll * (action == 0)
        return (
            {"achieved_goal": self.state.copy(), "desired_goal": self.goal},
            reward,
            solved,
            self.age == self.bits,
            info,
        )

    def compute_reward(self, achieved, desired, info):
        return self.compute_terminated(achieved, desired, info) - 1.0

    def compute_terminated(self, achieved, desired, info):
        return np.array_equal(achieved, desired)


class Fragile(gymnasium.Wrapper):
    """CartPole, with statistics that outlast a reset. With `breaks`, its first step raises."""

    def __init__(self, breaks=False):
        super().__init__(gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1", max_episode_steps=30)))
        self.breaks = breaks

    def step(self, action):
        if self.breaks:
            raise RuntimeError("the simulator has diverged")
        return super().step(action)
