"""JaxMARL's side of compare.py: IPPO in JAX, with the networks and settings of its baselines for MPE and SMAX.

Its package holds the environments, and not the baselines. As there, collecting and updating are one compiled program.
"""

import time
from dataclasses import dataclass
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import jaxmarl
import numpy as np
import optax
import work
from jaxmarl.environments.smax import map_name_to_scenario

LENGTH, EPOCHS, MINIBATCHES = 128, 4, 4  # of a rollout
DISCOUNT, GAE_LAMBDA, ENTROPY = 0.99, 0.95, 0.01


@dataclass(frozen=True)
class Recipe:
    copies: int
    rate: float
    clip: float
    most_norm: float
    is_recurrent: bool


def dense(size, gain=2**0.5):
    return nn.Dense(size, kernel_init=nn.initializers.orthogonal(gain))


class Forgetful(nn.Module):
    @nn.compact
    def __call__(self, memory, step):
        seen, is_new = step
        return nn.GRUCell(128)(jnp.where(is_new[:, None], 0, memory), seen)


class Network(nn.Module):
    actions: int
    is_recurrent: bool

    @nn.compact
    def __call__(self, memory, steps):
        """`steps` are [step, agent of a copy]. It gives the next memory, log-probabilities and values."""
        seen = steps["seen"]
        if self.is_recurrent:
            unrolled = nn.scan(Forgetful, variable_broadcast="params", split_rngs={"params": False})()
            memory, seen = unrolled(memory, (nn.relu(dense(128)(seen)), steps["is_new"]))
            policy, critic = (nn.relu(dense(128, 2)(seen)) for _ in range(2))
        else:
            policy, critic = (nn.tanh(dense(64)(nn.tanh(dense(64)(seen)))) for _ in range(2))
        logits = jnp.where(steps["allowed"], dense(self.actions, 0.01)(policy), -1e10)
        return memory, nn.log_softmax(logits), dense(1, 1)(critic)[..., 0]


class Ippo:
    def __init__(self, env, recipe, rollouts):
        self.env = env
        self.recipe = recipe
        self.rows = env.num_agents * recipe.copies
        self.network = Network(env.action_space(env.agents[0]).n, recipe.is_recurrent)
        rate = optax.linear_schedule(recipe.rate, 0, rollouts * EPOCHS * MINIBATCHES)
        self.optimiser = optax.chain(optax.clip_by_global_norm(recipe.most_norm), optax.adam(rate, eps=1e-5))

    def start(self, key):
        observations, state = jax.vmap(self.env.reset)(jax.random.split(key, self.recipe.copies))
        inputs = self.inputs(observations, state, jnp.ones(self.rows, bool))
        memory = jnp.zeros((self.rows, 128 * self.recipe.is_recurrent))
        weights = self.network.init(key, memory, jax.tree.map(lambda part: part[None], inputs))
        return (weights, self.optimiser.init(weights)), (state, inputs, memory, jnp.zeros(self.rows))

    def joined(self, by_agent):
        return jnp.concatenate([by_agent[agent] for agent in self.env.agents])

    def inputs(self, observations, state, is_new):
        allowed = jnp.ones((self.rows, self.network.actions))
        if self.recipe.is_recurrent:
            allowed = self.joined(jax.vmap(self.env.get_avail_actions)(state))
        return {"seen": self.joined(observations), "allowed": allowed, "is_new": is_new}

    def decide(self, weights, memory, inputs):
        memory, log_probs, values = self.network.apply(weights, memory, jax.tree.map(lambda part: part[None], inputs))
        return memory, log_probs[0], values[0]

    def play(self, weights, world, key):
        state, inputs, memory, earned = world
        acting, stepping = jax.random.split(key)
        memory, log_probs, values = self.decide(weights, memory, inputs)
        actions = jax.random.categorical(acting, log_probs)
        by_agent = dict(zip(self.env.agents, actions.reshape(self.env.num_agents, -1), strict=True))
        keys = jax.random.split(stepping, self.recipe.copies)
        observations, state, rewards, dones, _ = jax.vmap(self.env.step)(keys, state, by_agent)
        rewards = self.joined(rewards)
        ended = jnp.tile(dones["__all__"], self.env.num_agents)
        earned += rewards
        step = inputs | {"action": actions, "log_prob": of_action(log_probs, actions), "value": values}
        step |= {"reward": rewards, "ended": ended, "earned": earned}
        return (state, self.inputs(observations, state, self.joined(dones)), memory, earned * ~ended), step

    def loss(self, weights, memory, steps):
        clip = self.recipe.clip
        _, log_probs, values = self.network.apply(weights, memory, steps)
        ratios = jnp.exp(of_action(log_probs, steps["action"]) - steps["log_prob"])
        advantages = jax.nn.standardize(steps["advantage"], axis=(0, 1))
        surrogate = jnp.minimum(ratios * advantages, ratios.clip(1 - clip, 1 + clip) * advantages)
        returns = steps["advantage"] + steps["value"]
        near = steps["value"] + (values - steps["value"]).clip(-clip, clip)
        error = jnp.maximum((values - returns) ** 2, (near - returns) ** 2)
        entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
        return (error / 4 - surrogate - ENTROPY * entropy).mean()

    def descend(self, learner, minibatch):
        weights, moments = learner
        change, moments = self.optimiser.update(jax.grad(self.loss)(weights, *minibatch), moments)
        return (optax.apply_updates(weights, change), moments), None

    def epoch(self, memory, steps, learner, key):
        picks = jax.random.permutation(key, len(memory)).reshape(MINIBATCHES, -1)
        minibatches = jax.tree.map(lambda part: part[:, picks].swapaxes(0, 1), steps)
        return jax.lax.scan(self.descend, learner, (memory[picks], minibatches))

    def rollout_and_update(self, carry, key):
        learner, world = carry
        memory = world[2]
        keys = jax.random.split(key, LENGTH + EPOCHS)
        world, steps = jax.lax.scan(partial(self.play, learner[0]), world, keys[:LENGTH])
        last_values = self.decide(learner[0], world[2], world[1])[2]
        _, steps["advantage"] = jax.lax.scan(gae, (0 * last_values, last_values), steps, reverse=True, unroll=8)
        scores = {"return": steps["earned"], "won": steps["reward"] >= 1}
        scores = jax.tree.map(lambda score: score.mean(where=steps["ended"]), scores)
        if not self.recipe.is_recurrent:  # steps are shuffled singly
            steps = jax.tree.map(lambda part: part.reshape(1, -1, *part.shape[2:]), steps)
            memory = jnp.zeros((LENGTH * self.rows, 0))
        learner, _ = jax.lax.scan(partial(self.epoch, memory, steps), learner, keys[LENGTH:])
        return (learner, world), scores


def of_action(log_probs, actions):
    return jnp.take_along_axis(log_probs, actions[..., None], -1)[..., 0]


def gae(later, step):
    advantage, next_value = later
    reach = DISCOUNT * ~step["ended"]
    advantage = step["reward"] + reach * (next_value + GAE_LAMBDA * advantage) - step["value"]
    return (advantage, step["value"]), advantage


def trained(env, recipe, steps, seed, measure):
    """The score is that of the last twentieth of its training episodes."""
    start = time.perf_counter()
    rollouts = int(steps) // (LENGTH * recipe.copies)
    ippo = Ippo(env, recipe, rollouts)

    @jax.jit
    def train(key):
        keys = jax.random.split(key, rollouts + 1)
        return jax.lax.scan(ippo.rollout_and_update, ippo.start(keys[0]), keys[1:])[1]

    scores = np.array(train(jax.random.PRNGKey(int(seed)))[measure])
    closing = float(scores[-max(rollouts // 20, 1) :].mean())
    return {"score": closing, "steps": int(steps), "seconds": time.perf_counter() - start}


def spread(seed, steps=work.JAXMARL_STEPS):
    recipe = Recipe(copies=16, rate=2.5e-4, clip=0.2, most_norm=0.5, is_recurrent=False)
    return trained(jaxmarl.make("MPE_simple_spread_v3"), recipe, steps, seed, "return")


def ppo_spread():
    result = spread(seed=0)
    return result["steps"] / result["seconds"]


def smax(seed, steps=work.SMAX_STEPS):
    recipe = Recipe(copies=128, rate=4e-3, clip=0.05, most_norm=0.25, is_recurrent=True)
    env = jaxmarl.make("HeuristicEnemySMAX", **work.SMAX | {"scenario": map_name_to_scenario(work.SMAX["scenario"])})
    return trained(env, recipe, steps, seed, "won")


if __name__ == "__main__":
    work.serve(spread, ppo_spread, smax)
