"""Slow transcriptions of the papers' formulas in float64, which share no code with tfdist."""

import math

import numpy as np


def episode_from(t, terminated, truncated):
    """The rows from t to the end of its episode, or of the unroll."""
    end = t
    while end < len(terminated) - 1 and not (terminated[end] or truncated[end]):
        end += 1
    return range(t, end + 1)


def n_step_return(t, n, rewards, next_values, terminated, discount):
    last = t + n - 1
    discounts = np.broadcast_to(discount, len(rewards))
    tail = 0.0 if terminated[last] else math.prod(discounts[t : t + n]) * next_values[last]
    return sum(math.prod(discounts[t : t + k]) * rewards[t + k] for k in range(n)) + tail


def gae(rewards, values, next_values, terminated, truncated, discount, lam):
    """The lambda-weighted mean of n-step returns, less the value (Schulman et al., 2016, equation 16)."""
    advantages = []
    for t in range(len(rewards)):
        longest = len(episode_from(t, terminated, truncated))
        weights = [(1 - lam) * lam ** (n - 1) for n in range(1, longest)] + [lam ** (longest - 1)]
        returns = [n_step_return(t, n, rewards, next_values, terminated, discount) for n in range(1, longest + 1)]
        advantages.append(sum(w * r for w, r in zip(weights, returns, strict=True)) - values[t])
    return np.array(advantages)


def vtrace(rewards, values, next_values, log_ratios, terminated, truncated, discount, max_rho, max_c):
    """Espeholt et al., 2018, equation 1, and the policy gradient of section 4.2."""
    rhos = [min(max_rho, math.exp(x)) for x in log_ratios]
    cs = [min(max_c, math.exp(x)) for x in log_ratios]
    discounts = np.broadcast_to(discount, len(rewards))
    bootstraps = [0.0 if ended else value for ended, value in zip(terminated, next_values, strict=True)]
    targets = []
    for s in range(len(rewards)):
        total = values[s]
        for t in episode_from(s, terminated, truncated):
            delta = rhos[t] * (rewards[t] + discounts[t] * bootstraps[t] - values[t])
            total += math.prod(discounts[s:t]) * math.prod(cs[s:t]) * delta
        targets.append(total)
    advantages = []
    for s in range(len(rewards)):
        following = targets[s + 1] if len(episode_from(s, terminated, truncated)) > 1 else bootstraps[s]
        advantages.append(rhos[s] * (rewards[s] + discounts[s] * following - values[s]))
    return np.array(targets), np.array(advantages)


def categorical(logits, action):
    """The log-probability of the action, and the entropy."""
    probabilities = np.exp(np.float64(logits)) / np.exp(np.float64(logits)).sum()
    return math.log(probabilities[action]), -sum(p * math.log(p) for p in probabilities)


def gaussian(means, log_stds, action):
    log_prob = entropy = 0.0
    for mean, std, x in zip(np.float64(means), np.exp(np.float64(log_stds)), np.float64(action), strict=True):
        log_prob += math.log(math.exp(-((x - mean) ** 2) / (2 * std**2)) / (std * math.sqrt(2 * math.pi)))
        entropy += 0.5 * math.log(2 * math.pi * math.e * std**2)
    return log_prob, entropy


def ppo_loss(log_probs, old_log_probs, entropies, values, old_values, advantages, clip, value_clip, weights):
    """Schulman et al., 2017, equation 9, negated, with standardised advantages and a clipped value."""
    standard = (advantages - advantages.mean()) / advantages.std()
    total = 0.0
    for i, advantage in enumerate(standard):
        ratio = math.exp(log_probs[i] - old_log_probs[i])
        surrogate = min(ratio * advantage, min(max(ratio, 1 - clip), 1 + clip) * advantage)
        target = old_values[i] + advantages[i]
        held = min(max(values[i], old_values[i] - value_clip), old_values[i] + value_clip)
        error = max((values[i] - target) ** 2, (held - target) ** 2) / 2
        total += -surrogate + weights["value"] * error - weights["entropy"] * entropies[i]
    return total / len(standard)
