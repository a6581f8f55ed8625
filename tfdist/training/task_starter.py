"""Starts a run's workers and evaluators: at once, or after timing an env to choose how many workers to use."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from tfdist.cluster.control.coordinator import Coordinator, WhileWaiting
from tfdist.cluster.env_timing import EnvTiming
from tfdist.cluster.layout import Layout, Machine, choose_layout
from tfdist.cluster.local_tasks import LocalTasks
from tfdist.cluster.spec import FIXED_FOR_GRADIENTS, Placement, why_layout_is_fixed
from tfdist.cluster.task_start import PackedEnv
from tfdist.core.env_spaces import EnvSpaces


@dataclass
class TaskStarter:
    """Starts the chief's local workers and evaluators, with a layout (numbers of workers and envs) that suits the env.

    A user's own loop may ask the workers for gradients, whose values depend on the layout. So in such a run, if timing
    the env suggests a layout other than the default, the tasks start only when the loop first asks for data.
    """

    coordinator: Coordinator
    tasks: LocalTasks | None
    envs: Mapping[str, PackedEnv]
    log: logging.Logger

    def __post_init__(self) -> None:
        self._plan = plan = self.coordinator.plan
        self._usual = usual = plan.placement
        self._timing: EnvTiming | None = None
        self._layout: Layout | None = None
        self._is_put_off = False
        self._has_warned = False
        if not self.tasks:
            return
        if not usual.is_provisional:
            self.tasks.run(usual.local, self.envs)
        elif self._env_key in self.tasks.timings:
            self._choose(self.tasks.timings[self._env_key])
        else:
            self.tasks.run(usual.first_tasks, self.envs)
            self.tasks.time_env(self.envs["worker"], plan.setups_for_timing(), self._choose)

    @property
    def _env_key(self) -> str | bytes:
        return self.envs["worker"].text or self.envs["worker"].pickled

    def _choose(self, timing: EnvTiming | None) -> None:
        assert self.tasks
        self.tasks.timings[self._env_key] = self._timing = timing
        layout = choose_layout(self._plan.config, self._usual, timing, Machine.here())
        with self.coordinator.changing():
            self._layout = layout
            self._is_put_off = self._plan.own_loop and layout.placement.envs != self._usual.envs
            if not self._is_put_off:
                self._start(layout)

    def _start(self, layout: Layout) -> None:
        assert self.tasks
        with self.coordinator.changing():
            self.coordinator.lay_out(layout.placement)
        self.tasks.run(layout.placement.local, self.envs)

    def wait_for_layout(self, while_waiting: WhileWaiting) -> Layout:
        """Waits until the numbers of workers and envs have been chosen, and returns them. A final choice is logged."""
        if self._usual.is_provisional:
            layout = self.coordinator.wait_for(lambda: self._layout, while_waiting)
        else:
            layout = Layout(self._usual, why_layout_is_fixed(self._plan.config) if self._usual.is_usual else "")
        if layout.reason and not self._is_put_off:
            self.log.info(layout.describe())
        return layout

    def wait_for_env_spaces(self, while_waiting: WhileWaiting) -> EnvSpaces:
        """Waits for the env's spaces, and returns them.

        They come from a task's env, or from the env made for timing.
        """
        if self._is_put_off and self._timing:
            self.coordinator.know_env(EnvSpaces.from_json(self._timing.spaces), self._timing.attributes)
        return self.coordinator.wait_for_env_spaces(while_waiting)

    def before_work(self, computes_gradients: bool = False) -> Placement | None:
        """Starts the workers and evaluators, if their start was delayed until the first request for data.

        It returns their placement if it has started them now. With `computes_gradients`, it warns if the number of
        workers was chosen by timing, since gradients depend on it.
        """
        if self._layout is None:
            return None
        if self._is_put_off:
            self._is_put_off = False
            if computes_gradients:
                self._layout = Layout(self._usual, FIXED_FOR_GRADIENTS)
            self._start(self._layout)
            self.log.info(self._layout.describe())
            return self._layout.placement
        workers = self._layout.placement.planned_workers
        if computes_gradients and workers != self._usual.planned_workers and not self._has_warned:
            self._has_warned = True
            self.log.warning(
                "gradients() depends on the number of workers, which was chosen by timing when this loop first "
                f"sampled. To repeat the run, set workers={workers}."
            )
        return None
