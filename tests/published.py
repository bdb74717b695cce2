"""Values published in textbooks, with the policies that they belong to."""

from typing import NamedTuple

from jaxbellman import problems


class Case(NamedTuple):
    model: object
    policy: object  # digits for actions, or "uniform" or "optimal"
    gamma: float
    values: str
    atol: float


FIXED_POLICY = {
    # Zhao, Mathematical Foundations of Reinforcement Learning
    "zhao_grid_2x2 fig2.4": Case(
        problems.zhao_grid_2x2,
        [
            [0.0, 0.0, 1.0, 0.0, 0.0],
            [0.0, 0.0, 1.0, 0.0, 0.0],
            [0.0, 1.0, 0.0, 0.0, 0.0],
            [0.0, 0.0, 0.0, 0.0, 1.0],
        ],
        0.9,
        "9 10 10 10",
        1e-12,
    ),
    "zhao_grid_2x2 fig2.5": Case(
        problems.zhao_grid_2x2,
        [
            [0.0, 0.5, 0.5, 0.0, 0.0],
            [0.0, 0.0, 1.0, 0.0, 0.0],
            [0.0, 1.0, 0.0, 0.0, 0.0],
            [0.0, 0.0, 0.0, 0.0, 1.0],
        ],
        0.9,
        "8.5 10 10 10",
        1e-12,
    ),
    "zhao_grid_5x5 fig2.7a_good1": Case(
        problems.zhao_grid_5x5,
        "1112200122032120143201033",
        0.9,
        "3.5 3.9 4.3 4.8 5.3 3.1 3.5 4.8 5.3 5.9 2.8 2.5 10 "
        "5.9 6.6 2.5 10 10 10 7.3 2.3 9 10 9 8.1",
        0.050000001,
    ),
    "zhao_grid_5x5 fig2.7a_good2": Case(
        problems.zhao_grid_5x5,
        "1111200112032120143201033",
        0.9,
        "3.5 3.9 4.3 4.8 5.3 3.1 3.5 4.8 5.3 5.9 2.8 2.5 10 "
        "5.9 6.6 2.5 10 10 10 7.3 2.3 9 10 9 8.1",
        0.050000001,
    ),
    "zhao_grid_5x5 fig2.7b_all_right": Case(
        problems.zhao_grid_5x5,
        "1111111111111111111111111",
        0.9,
        "-6.6 -7.3 -8.1 -9 -10 -8.5 -8.3 -8.1 -9 -10 -7.5 -8.3 -8.1 "
        "-9 -10 -7.5 -7.2 -9.1 -9 -10 -7.6 -7.3 -8.1 -9 -10",
        0.050000001,
    ),
    "zhao_grid_5x5 fig2.7b_bad2": Case(
        problems.zhao_grid_5x5,
        "1330024121312344200141414",
        0.9,
        "0 0 0 -10 -10 -9 -10 -0.4 -0.5 -10 -10 -0.5 0.5 -0.5 0 0 -1 -0.5 -0.5 -10 0 0 0 0 0",
        0.050000001,
    ),
    "zhao_grid_5x5 fig3.4a_drawn_policy": Case(
        problems.zhao_grid_5x5,
        "2122222222112221143301033",
        0.9,
        "5.8 5.6 6.2 6.5 5.8 6.5 7.2 8 7.2 6.5 7.2 8 10 8 7.2 8 10 10 10 8 7.2 9 10 9 8.1",
        0.050000001,
    ),
    "zhao_grid_5x5 fig3.4b_drawn_policy": Case(
        problems.zhao_grid_5x5,
        "1111200112032120143201033",
        0.5,
        "0 0 0 0 0 0 0 0 0 0.1 0 0 2 0.1 0.1 0 2 2 2 0.2 0 1 2 1 0.5",
        0.050000001,
    ),
    "zhao_grid_5x5 fig3.4c_drawn_policy": Case(
        problems.zhao_grid_5x5,
        "2432202040442422143001033",
        0.0,
        "0 0 0 0 0 0 0 0 0 0 0 0 1 0 0 0 1 1 1 0 0 0 1 0 0",
        0.050000001,
    ),
    "zhao_grid_5x5 fig8.6_uniform": Case(
        problems.zhao_grid_5x5,
        "uniform",
        0.9,
        "-3.8 -3.8 -3.6 -3.1 -3.2 -3.8 -3.8 -3.8 -3.1 -2.9 -3.6 -3.9 -3.4 "
        "-3.2 -2.9 -3.9 -3.6 -3.4 -2.9 -3.2 -4.5 -4.2 -3.4 -3.4 -3.5",
        0.050000001,
    ),
    # Sutton and Barto, Reinforcement Learning: An Introduction, 2nd edition
    "sutton_barto_grid_5x5 fig3.2": Case(
        problems.sutton_barto_grid_5x5,
        "uniform",
        0.9,
        "3.3 8.8 4.4 5.3 1.5 1.5 3 2.3 1.9 0.5 0.1 0.7 0.7 "
        "0.4 -0.4 -1 -0.4 -0.4 -0.6 -1.2 -1.9 -1.3 -1.2 -1.4 -2",
        0.050000001,
    ),
    # pymdptoolbox 4.0b3, docstring of PolicyIteration
    "forest policy_iteration": Case(problems.forest, "000", 0.9, "26.244 29.484 33.484", 1e-11),
    # QuantEcon 0.11.4, docstring of DiscreteDP
    "puterman_two_state sigma=[0,0]": Case(
        problems.puterman_two_state, "00", 0.95, "-8.57142857 -20", 6e-09
    ),
}

OPTIMAL = {
    "zhao_grid_5x5 fig3.4a_optimal": Case(
        problems.zhao_grid_5x5,
        "optimal",
        0.9,
        "5.8 5.6 6.2 6.5 5.8 6.5 7.2 8 7.2 6.5 7.2 8 10 8 7.2 8 10 10 10 8 7.2 9 10 9 8.1",
        0.050000001,
    ),
    "zhao_grid_5x5 fig3.4b_optimal": Case(
        problems.zhao_grid_5x5,
        "optimal",
        0.5,
        "0 0 0 0 0 0 0 0 0 0.1 0 0 2 0.1 0.1 0 2 2 2 0.2 0 1 2 1 0.5",
        0.050000001,
    ),
    "zhao_grid_5x5 fig3.4c_optimal": Case(
        problems.zhao_grid_5x5,
        "optimal",
        0.0,
        "0 0 0 0 0 0 0 0 0 0 0 0 1 0 0 0 1 1 1 0 0 0 1 0 0",
        0.050000001,
    ),
    # Sutton and Barto, Reinforcement Learning: An Introduction, 2nd edition
    "sutton_barto_grid_5x5 fig3.5": Case(
        problems.sutton_barto_grid_5x5,
        "optimal",
        0.9,
        "22 24.4 22 19.4 17.5 19.8 22 19.8 17.8 16 17.8 19.8 17.8 "
        "16 14.4 16 17.8 16 14.4 13 14.4 16 14.4 13 11.7",
        0.050000001,
    ),
    # pymdptoolbox 4.0b3, docstring of PolicyIteration
    "forest optimal": Case(problems.forest, "optimal", 0.9, "26.244 29.484 33.484", 1e-11),
    # QuantEcon 0.11.4, docstring of DiscreteDP
    "puterman_two_state optimal": Case(
        problems.puterman_two_state, "optimal", 0.95, "-8.57142857 -20", 6e-09
    ),
}
