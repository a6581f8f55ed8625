"""Points out what may keep a policy from learning in an env, from what random actions showed of it.

Each note states something that was measured, and then what that may mean. Sound envs earn some notes too.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from gymnasium.spaces import Box

from tfdist.core.env_spaces import list_names
from tfdist.core.spaces import is_bounded
from tfdist.reporting.progress import amount
from tfdist.tools.env_play import LEAST_STEPS_TO_LINK, RandomPlay, counted, describe_range
from tfdist.tools.env_probe import ItemFeature, Trajectory, is_summarized, repeats_exactly
from tfdist.tools.regression import correlations

_LEAST_STEPS = 20
"""The fewest random steps from which to conclude that something never happens, such as a change in a feature."""
_LEAST_EPISODES = 3
_LEAST_STARTS_TO_FIT = 8
_LONG_EPISODE = 1000
_COST_NAMES = re.compile(r"cost|loss|error|dist|penalt|delay|latency", re.IGNORECASE)
_ADD_THE_TIME = "add the time to the observation, as the wrappers TimeLimit and then TimeAwareObservation do"


def notes_on(play: RandomPlay, is_game: bool) -> list[str]:
    """Returns a sentence or two on each thing in an env's random play that is often a mistake."""
    if len(play.rewards) < _LEAST_STEPS:
        return list(_on_repeating(play))
    finders: list[Callable[[RandomPlay], Iterable[str]]] = [_on_constant_reward, _on_dead_features, _on_bounds]
    finders += [_on_fixed_ending, _on_endless_episodes, _on_early_ending, _on_repeating]
    if not is_game:  # there, other agents act too, and an agent's episode is not the env's
        finders += [_on_starts, _on_truncation, _on_frozen_ends, _on_stale_observations, _on_scale_of_resets]
        finders += [_on_effect_of_actions, _on_sign_of_reward, _on_size_of_reward, _on_hidden_state, _on_schedule]
    return [note for find in finders for note in find(play)]


# Rewards


def _on_constant_reward(play: RandomPlay) -> Iterator[str]:
    if np.ptp(play.rewards):
        return
    reward = play.rewards[0]
    said = f"The reward was always {amount(reward + 0.0)}."
    if reward == 0:
        yield (
            f"{said} Either it is never paid, or it is too rare for random actions to find, and then learning is "
            "slow without a reward for progress."
        )
    elif play.ended and not np.ptp(play.lengths) and len(play.ended) >= _LEAST_EPISODES:
        aim = "reach a goal that ends an episode" if reward < 0 else "avoid a failure that ends an episode, not a goal"
        yield (
            f"{said} All episodes had the same return too, so nothing is learned until one differs. Such a reward "
            f"teaches a policy to {aim}."
        )
    elif reward > 0:
        yield f"{said} That pays for long episodes: right if an ending is a failure, and wrong if it is a goal."
    else:
        yield f"{said} That pays for ending early: right if an ending is a goal, and the wrong sign if it is a failure."


def _on_early_ending(play: RandomPlay) -> Iterator[str]:
    is_terminated = np.array([episode.terminated for episode in play.ended])
    if len(play.ended) < 2 * _LEAST_EPISODES or not (np.ptp(play.rewards) and is_terminated.any()):
        return
    order = np.argsort(play.lengths, kind="stable")
    short, long = np.array_split(order, 2)
    ongoing = play.rewards[~play.is_last]
    is_linked = correlations(play.lengths[:, None], play.returns)[0] < -0.6
    # If many steps earn something, as in Ant-v5, a better policy gains by going on, though a random one loses.
    if is_linked and is_terminated[order[0]] and ongoing.mean() < 0 and (ongoing > 0).mean() < 0.1:
        yield (
            f"The rewards pay for ending early: the shorter half of the episodes returned "
            f"{amount(play.returns[short].mean())}, and the longer half {amount(play.returns[long].mean())}. That is "
            "right if an ending is a goal. If it is a failure, check the reward's sign, or make failing cost more."
        )
    last_rewards = play.rewards[play.is_last][is_terminated]
    if len(ongoing) and not ongoing.any() and last_rewards.max() <= 0 and last_rewards.min() < 0:
        yield (
            f"The only rewards were negative, down to {amount(last_rewards.min())}, and came as an episode terminated. "
            "That is right for a failure. If it marks a goal, the sign is wrong."
        )


def _on_sign_of_reward(play: RandomPlay) -> Iterator[str]:
    advice = "If that is a cost, the reward has the wrong sign."
    if at_rest := _zero_at_lowest_rewards(*play.amounts):
        yield f"The reward was lowest with {list_names(at_rest, 4)} near 0, so it pays for moving away from 0. {advice}"
    infos = [info for episode in play.episodes for info in episode.infos]
    for key in filter(_COST_NAMES.search, infos[0]):
        values = np.array([[info.get(key, 0.0)] for info in infos])
        if values.min() >= 0 and (link := correlations(values, play.rewards)[0]) > 0.9:
            yield f"The reward rose with info[{key!r}] (correlation {link:.2f}). {advice}"
            break
    successes = np.array([bool(episode.infos[-1].get("is_success")) for episode in play.ended], bool)
    if min(successes.sum(), (~successes).sum()) >= _LEAST_EPISODES:
        won, lost = play.returns[successes].mean(), play.returns[~successes].mean()
        if won <= lost:
            yield (
                f"Episodes with is_success returned {amount(won)}, and the others {amount(lost)}. So the rewards do "
                "not pay for success; check their sign, and what the steps before it earn."
            )


def _zero_at_lowest_rewards(names: np.ndarray, values: np.ndarray, rewards: np.ndarray) -> list[str]:
    """Returns the signed features that are near 0 when the reward is lowest, which suggests a cost paid as a reward."""
    if len(rewards) < LEAST_STEPS_TO_LINK or len(np.unique(rewards)) < _LEAST_STEPS:
        return []
    is_centred = np.minimum((values > 0).mean(0), (values < 0).mean(0)) > 0.2
    sizes = np.abs(values[:, is_centred])
    shares = sizes[rewards <= np.quantile(rewards, 0.05)].mean(0) / sizes.mean(0)
    return [] if (shares > 1.5).any() else names[is_centred][shares < 0.45].tolist()


def _on_size_of_reward(play: RandomPlay) -> Iterator[str]:
    sizes = np.abs(play.rewards[play.rewards != 0])
    if len(sizes) and sizes.max() > 1e4 * np.quantile(sizes, 0.75):
        yield (
            f"The largest reward had a size of {amount(sizes.max())}, and most were under "
            f"{amount(np.quantile(sizes, 0.75))}. So the small ones will hardly count."
        )
    long = [np.array(episode.rewards[:-1]) for episode in play.episodes if len(episode) >= 10]
    if len(long) < _LEAST_EPISODES:
        return
    first, last = (np.median([abs(rewards[step]) for rewards in long]) for step in (0, -1))
    change = np.concatenate([np.abs(np.diff(rewards)) for rewards in long]).mean()
    if last > 6 * first and change < 0.25 * np.abs(np.concatenate(long)).mean():
        yield (
            f"The reward built up through each episode, from a size of {amount(first)} to {amount(last)}. If it is a "
            "running total, return only each step's part of it."
        )


def _on_hidden_state(play: RandomPlay) -> Iterator[str]:
    is_dense = max(Counter(play.rewards.tolist()).values()) < 0.7 * len(play.rewards)
    reward_fit = play.predict(play.rewards[:, None], play.after) if is_dense else None
    advice = "Add what is missing to the observation, or set model.memory."
    if reward_fit and reward_fit.explained[0] < 0.6 and reward_fit.persistence[0] > 0.6:
        yield (
            f"A regression on the observations and the action explained {reward_fit.explained[0]:.0%} of the reward, "
            f"and the rest carried over from step to step. So it may depend on a hidden state. {advice}"
        )
    elif reward_fit and reward_fit.explained[0] < 0.02:
        yield (
            "A regression on the observations and the action explained next to nothing of the reward. It may be mostly "
            "noise, or come late, or depend on a hidden state that belongs in the observation."
        )
    is_smooth = play.is_amount & ((play.before != play.after).mean(0) > 0.9)
    if not (is_smooth.any() and (motion := play.predict((play.after - play.before)[:, is_smooth]))):
        return
    is_hidden = np.zeros_like(is_smooth)
    is_hidden[is_smooth] = (motion.explained < 0.7) & (motion.persistence > 0.5)
    if is_hidden.sum() > is_smooth.sum() / 2:
        yield (
            f"The changes of {play.names(is_hidden)} carried over from step to step, but a regression on the "
            f"observation and the action did not explain them. A velocity or another state may be hidden. {advice}"
        )


# Observations


def _on_schedule(play: RandomPlay) -> Iterator[str]:
    """Looks for a feature, such as a set point, that changes at a fixed step which no observation foretells."""
    is_scheduled, course = play.schedule
    if play.shows_time or not is_scheduled.any():
        return
    next_after: dict[bytes, np.ndarray] = {}
    for step, (before, after) in enumerate(itertools.pairwise(np.where(is_scheduled, course, 0)), 1):
        is_surprise = next_after.setdefault(before.tobytes(), after) != after
        if (changed := is_surprise & (before != after)).any():
            yield (
                f"{play.names(changed)} changed at step {step:,} of every episode, but no feature shows the time. A "
                f"policy cannot foresee that, and may credit its actions with the change. So {_ADD_THE_TIME}."
            )
            return


def _on_dead_features(play: RandomPlay) -> Iterator[str]:
    if not play.varies.any():
        yield "The observation never changed, so a policy cannot tell one state from another. Check that it is updated."
        return
    is_count = play.features.where(lambda leaf: leaf.name.startswith("len("))
    is_sensed = play.is_plain & ~is_count & ~play.under("desired_goal")
    dead = ~play.varies & is_sensed
    for leaf, columns in zip(play.features.leaves, play.features.columns, strict=True):
        if isinstance(leaf, ItemFeature):
            values = play.values_of(leaf, columns)
            dead[columns] = len(values) >= _LEAST_STEPS and not np.ptp(values)
        elif is_summarized(leaf):
            dead[columns] = not play.varies[columns].any()
    if dead.any():
        yield (
            f"{play.names(dead)} never changed. A dead feature may be a stuck sensor or a value that was rounded "
            "away, or may change only in states that random actions do not reach."
        )
    if play.ages.max() == 0:
        return
    if not play.moves.any():
        yield "No step changed the observation; only resets did. Check that `step` returns the new state."
    elif (fixed := play.varies & ~play.moves & is_sensed).any():
        yield f"{play.names(fixed)} changed only at a reset. That is right for a goal, but may be a stuck sensor."
    first_with: dict[bytes, str] = {}
    is_own = play.is_amount & ~play.under("achieved_goal")  # that is meant to repeat a part of the state
    for name, values in zip(np.array(play.features.names)[is_own], play.after.T[is_own], strict=True):
        if len(np.unique(values)) > _LEAST_STEPS and (twin := first_with.setdefault(values.tobytes(), name)) != name:
            yield f"{name} always equalled {twin}. One of them may have been meant to hold something else."
            return


def _on_bounds(play: RandomPlay) -> Iterator[str]:
    low = np.full(len(play.varies), -np.inf)
    high = -low
    for leaf, columns in zip(play.features.leaves, play.features.columns, strict=True):
        if isinstance(space := leaf.space, Box) and is_summarized(leaf):
            low[columns.start], high[columns.start + 1] = space.low.min(), space.high.max()
        elif isinstance(space, Box):
            low[columns], high[columns] = space.low.ravel(), space.high.ravel()
    excess = np.maximum(low - play.observations, play.observations - high)
    for leaf, columns in zip(play.features.leaves, play.features.columns, strict=True):
        if isinstance(leaf, ItemFeature):
            excess[play.observations[:, leaf.count_column] == 0, columns] = 0
    if (outside := (excess > 1e-5 * np.abs(play.observations)).any(0)).any():
        row, column = np.unravel_index(excess.argmax(), excess.shape)
        value = play.observations[row, column]
        bound = high[column] if value > high[column] else low[column]
        yield (
            f"{play.names(outside)} went outside the observation space, as far as {value:.6g} for a bound of "
            f"{bound:.6g}. The bounds or the units may be wrong, or an episode may go on when it should end."
        )


def _on_stale_observations(play: RandomPlay) -> Iterator[str]:
    has_changed = (play.before != play.after).any(1)
    is_first = play.ages == 0
    if is_first.sum() < _LEAST_EPISODES or has_changed.sum() < _LEAST_STEPS or is_first.mean() > 0.3:
        return
    if (period := np.gcd.reduce(np.diff(np.flatnonzero(has_changed))[np.diff(play.ages[has_changed]) > 0])) > 1:
        yield f"The observation changed only every {period} steps, so in between the policy acts on an old one."
    elif not has_changed[is_first].any() and has_changed[~is_first].mean() > 0.9:
        yield (
            "The first step of each episode returned the same observation as its reset. The observation may lag: "
            "check that `step` reads the state after it applies the action."
        )
    jumps = np.abs(play.after - play.before)
    is_odd = play.is_amount & (np.median(jumps[is_first], 0) > 5 * jumps[~is_first].max(0)) & jumps[~is_first].any(0)
    if is_odd.any():
        yield (
            f"{play.names(is_odd)} jumped in the first step of an episode, far more than in any other. Check that "
            "`reset` builds its observation as `step` does."
        )
    if (is_live := play.is_amount & play.varies).sum() == play.varies.sum():
        found = play.predict(play.after[:, is_live])
        if found and found.explained.max() < 0.02:
            yield (
                "Each observation seemed unrelated to the one before, and to the action. That is right if each step "
                "is a new case; otherwise it may be noise."
            )


# Resets


def _on_scale_of_resets(play: RandomPlay) -> Iterator[str]:
    """Looks for features that an episode's first step multiplies by another factor than its second step does."""
    episodes = [*play.episodes, *(original for original, _, _ in play.evidence.branches)]
    openings = np.array([episode.observations[:3] for episode in episodes if len(episode) >= 2])
    if len(openings) < _LEAST_STARTS_TO_FIT:
        return
    is_scaled = np.zeros_like(play.is_amount)
    for column in np.flatnonzero(play.is_amount):
        at_reset, first, second = openings[:, :, column].T
        are_linked = correlations(np.stack([at_reset, second], 1), first).min() > 0.95
        if are_linked and len(np.unique(at_reset)) >= _LEAST_STARTS_TO_FIT:
            ratio = (first.std() / at_reset.std()) / (second.std() / first.std())
            is_scaled[column] = max(ratio, 1 / ratio) > 1.5
    if is_scaled.any():
        yield (
            f"{play.names(is_scaled)} had another scale after a reset than after a step. Check that `reset` scales "
            "its observation as `step` does."
        )


def _on_repeating(play: RandomPlay) -> Iterator[str]:
    repeats = play.evidence.repeats
    if play.evidence.draws_globally:
        repeats = repeats[1:]  # only the later ones had the global generators seeded
        yield (
            "The env used a global generator, such as `np.random`, which all the envs of a process share. A run's "
            "weights then depend on `workers`. Give each env its own generator, such as `self.np_random`."
        )
    if pair := next((pair for pair in repeats if not repeats_exactly(*pair)), None):
        yield (
            f"With the same seed{_describe_difference(*pair)}. The env may ignore its seed: call "
            "`super().reset(seed=seed)`, and draw from `self.np_random`. Or `reset` may leave state behind."
        )


def _describe_difference(first: Trajectory, again: Trajectory) -> str:
    step = first.first_difference(again)
    if step == 0:
        return ", two resets gave different observations"
    if step:
        return f" and the same actions, a replay gave another observation at step {step}"
    outcome = "ended at another step" if first.has_rewards_of(again) else "gave other rewards"
    return f" and the same actions, a replay {outcome}"


def _on_starts(play: RandomPlay) -> Iterator[str]:
    if len(play.episodes) <= _LEAST_EPISODES or not play.varies.any():
        return
    starts = np.array([episode.observations[0] for episode in play.episodes[1:]])
    ends = np.array([episode.observations[-1] for episode in play.episodes[:-1]])
    is_kept = play.is_plain & play.moves & (starts == ends).all(0) & (np.ptp(starts, axis=0) > 0)
    if is_kept.any():
        yield f"Each episode began with {play.names(is_kept)} as the last one ended. `reset` may leave state behind."
    elif not np.ptp(starts, axis=0).any() and play.ages.max() > 0:
        yield (
            "Every episode began with the same observation. If starts should vary, check that `reset` does not use a "
            "fixed seed."
        )


# Endings


def _on_fixed_ending(play: RandomPlay) -> Iterator[str]:
    if len(play.ended) < 2:
        return
    longest = play.lengths.max()
    count = sum(episode.terminated and len(episode) == longest for episode in play.ended)
    is_usual = count == len(play.ended) or count >= max(_LEAST_EPISODES, len(play.ended) / 50)
    stands_out = count > 2 * np.sum((play.lengths < longest) & (play.lengths >= longest - 2))
    if longest == 1:
        yield "Every episode ended after one step. That is right for a bandit; otherwise check the two flags of `step`."
    elif len(play.ended) > _LEAST_STEPS and play.lengths[1:].max() == 1:
        yield "Every episode but the first ended after one step. `reset` may leave a counter or a flag as it was."
    elif is_usual and stands_out and not play.shows_time:
        which = "Every episode" if count == len(play.ended) else f"No episode was longer than the {count:,} that"
        yield (
            f"{which} terminated at step {longest:,}. If that is a time limit, return it as `truncated` and not as "
            f"`terminated`, or {_ADD_THE_TIME}."
        )


def _on_truncation(play: RandomPlay) -> Iterator[str]:
    lengths = np.array([len(episode) for episode in play.ended if not episode.terminated])
    if len(set(lengths)) >= _LEAST_EPISODES:
        yield (
            f"Episodes were truncated at different steps, from {describe_range(lengths)}. A goal or a "
            "failure should be `terminated`, so check that the two flags are not swapped, and that `reset` restarts "
            "the clock."
        )
    elif len(lengths) > len(play.ended) / 2 and 1 < lengths.max() <= 10:
        yield f"Most episodes were truncated after only {lengths.max()} steps. Check that the task fits in that time."


def _on_endless_episodes(play: RandomPlay) -> Iterator[str]:
    last = play.episodes[-1]
    others = play.lengths.max(initial=0)
    if not (last.has_ended or play.evidence.time_limit) and len(last) >= max(_LONG_EPISODE, 3 * others):
        yield (
            f"An episode had not ended after {len(last):,} steps, and no time limit is known. If it should end, check "
            "`terminated`, or add a TimeLimit wrapper. If it should not, set evaluation.max_episode_steps."
        )


def _on_frozen_ends(play: RandomPlay) -> Iterator[str]:
    def is_frozen(episode: Trajectory) -> bool:
        late = episode.observations[-max(len(episode) // 3, _LEAST_STEPS) :]
        return not episode.terminated and len(episode) > 2 * _LEAST_STEPS and not np.ptp(late, axis=0).any()

    count = sum(map(is_frozen, play.episodes))
    if play.moves.any() and count > len(play.episodes) / 2:
        yield (
            f"In {counted(count, 'episode')} the observation stopped changing, whatever the action, but the episode "
            "went on. The env may reach its end and not say `terminated`."
        )


# Actions


def _on_effect_of_actions(play: RandomPlay) -> Iterator[str]:
    evidence = play.evidence
    if any(isinstance(leaf.space, Box) and not is_bounded(leaf).all() for leaf in evidence.spaces.action.leaves):
        yield "An action lacks a real bound, so a policy starts with steps of about 1 in it. Give the action's range."
    steps = sum(min(len(first), len(second)) - shared for first, second, shared in evidence.branches)
    if steps < _LEAST_STEPS / 2:
        return
    said = f"With the same seed, other actions gave the same {{}} in all {steps:,} steps tried."
    differences = [(first.first_difference(second), shared) for first, second, shared in evidence.branches]
    delays = [step - shared - 1 for step, shared in differences if step is not None]
    have_same_rewards = all(first.has_rewards_of(second) for first, second, _ in evidence.branches)
    rewards_vary = len({reward for first, _, _ in evidence.branches for reward in first.rewards[:-1]}) > 2
    have_same_lengths = all(len(first) == len(second) for first, second, _ in evidence.branches)
    if not delays and have_same_rewards and have_same_lengths:
        yield f"{said.format('observations and rewards')} The env may ignore its action."
        return
    if have_same_rewards and rewards_vary and have_same_lengths:
        yield f"{said.format('rewards')} The reward may not depend on what the policy does."
    if not delays and play.moves.any() and play.ages.max() > 0:
        yield f"{said.format('observations')} If actions change the state, the observation does not show it."
    elif len(delays) >= _LEAST_EPISODES and min(delays) > 0 and delays.count(min(delays)) >= 0.75 * len(delays):
        yield (
            f"An action first showed in the observation {counted(min(delays), 'step')} late. The observation may "
            "lag, or actions may be applied late. If that delay is real, add the pending actions to the observation."
        )
    if delays and evidence.idle_parts:
        yield f"Changing {list_names(evidence.idle_parts, 4)} never changed an observation. The env may ignore it."
    is_box = isinstance(evidence.spaces.action.space, Box)
    if evidence.alike_actions and (delays or not is_box):
        first, *others = map(list_names, evidence.alike_actions[:3])
        more = "".join(f"; so did {group}" for group in others)
        cause = (
            "The env may clip or round them" if is_box else "One may be wired wrongly, or matter only in rare states"
        )
        yield f"The actions {first} had the same effect wherever they were tried{more}. {cause}."
