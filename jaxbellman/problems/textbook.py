"""Models from textbooks and papers, for which values have been published."""

import numpy as np

from jaxbellman.model import arguments
from jaxbellman.model.mdp import MDP
from jaxbellman.problems.grids import grid_world
from jaxbellman.problems.parameters import require_number, require_probability, require_size


def zhao_grid_2x2() -> MDP:
    """Zhao, Mathematical Foundations of Reinforcement Learning, Figure 2.4."""
    return grid_world([".X", ".T"], stay=True, bump_reward=-1)


def zhao_grid_5x5() -> MDP:
    """Zhao, Mathematical Foundations of Reinforcement Learning, Figure 2.7."""
    return grid_world([".....", ".XX..", "..X..", ".XTX.", ".X..."], stay=True, bump_reward=-1)


def sutton_barto_grid_4x4() -> MDP:
    """Sutton and Barto, Reinforcement Learning: An Introduction, 2nd edition, Figure 4.1."""
    return grid_world(["G...", "....", "....", "...G"], step_reward=-1, target_reward=-1)


def sutton_barto_grid_5x5() -> MDP:
    """Sutton and Barto, Figure 3.2: any move from A or B jumps to A' or B' and pays 10 or 5."""
    plain = grid_world(["....."] * 5, bump_reward=-1)
    state, action, next_state, probability, reward, _ = plain.transitions()
    for source, target, prize in ((1, 21, 10), (3, 13, 5)):
        next_state[state == source], reward[state == source] = target, prize
    return MDP.from_transitions(
        state, action, next_state, probability, reward, action_names=plain.action_names
    )


def random_walk(n_inner: int = 5) -> MDP:
    """Sutton and Barto, Example 6.2: a fair walk that pays 1 for leaving on the right."""
    require_size(n_inner=n_inner, outcomes=2)
    states = np.arange(n_inner + 2)
    successors = states[:, None, None] + np.array([-1, 1])
    return MDP.from_successors(
        successors,
        np.full(successors.shape, 0.5),
        successors == states[-1],
        terminal=[0, states[-1]],
        initial=states == len(states) // 2,
    )


def short_corridor() -> MDP:
    """Sutton and Barto, Example 13.1: the two actions swap their effects in the second state."""
    successors = np.array([[1, 0], [0, 2], [3, 1], [3, 3]])[..., None]
    return MDP.from_successors(
        successors,
        np.ones(successors.shape),
        -np.ones(4),
        terminal=[3],
        initial=[1, 0, 0, 0],
        action_names=("right", "left"),
    )


def puterman_two_state() -> MDP:
    """Puterman, Markov Decision Processes, Section 3.1."""
    return MDP.from_transitions(
        [0, 0, 0, 1], [0, 0, 1, 0], [0, 1, 1, 1], [0.5, 0.5, 1, 1], [5, 5, 10, -1]
    )


def forest(
    n_states: int = 3, fire: float = 0.1, wait_reward: float = 4, cut_reward: float = 2
) -> MDP:
    """The forest management example of the MDP Toolbox. The rewards are the oldest state's."""
    require_size(n_states=arguments.count("n_states", n_states, least=2), outcomes=4)
    require_probability(fire=fire)
    require_number(wait_reward=wait_reward, cut_reward=cut_reward)
    successors = np.zeros((n_states, 2, 2), int)
    successors[:, 0, 1] = np.minimum(np.arange(n_states) + 1, n_states - 1)
    probabilities = np.broadcast_to([[fire, 1 - fire], [1, 0]], successors.shape)
    rewards = np.zeros((n_states, 2))
    rewards[1:, 1], rewards[-1] = 1, (wait_reward, cut_reward)
    return MDP.from_successors(successors, probabilities, rewards, action_names=("wait", "cut"))


def haddad_monmege(n: int = 20, bias: float = 0.7) -> MDP:
    """Haddad and Monmege's chain, on which the usual stopping rule of value iteration fails.

    From the middle of 2n + 1 states, state 0 is reached, and pays 1, with probability `bias`.
    """
    require_size(n=n, outcomes=4)
    require_probability(bias=bias)
    states = np.arange(2 * n + 1)
    successors = np.stack([states + np.sign(states - n), np.full_like(states, n)], axis=-1)
    probabilities = np.full(successors.shape, 0.5)
    successors[n], probabilities[n] = (n - 1, n + 1), (bias, 1 - bias)
    return MDP.from_successors(
        successors[:, None],
        probabilities[:, None],
        successors[:, None] == 0,
        terminal=[0, 2 * n],
        initial=states == n,
    )
