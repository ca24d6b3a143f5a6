"""A connect four policy's share of wins from either seat, against random play and a two-move search.

python benchmarks/connect_four.py RUN [--games 500]
"""

import argparse
from collections.abc import Callable

import numpy as np
from pettingzoo.classic.connect_four.connect_four import raw_env

from marl.experiments.policy import Policy, load_policy

ROWS, COLUMNS = 6, 7
LINES = np.array(
    [
        [(row + i * down) * COLUMNS + column + i * right for i in range(4)]
        for down, right in ((0, 1), (1, 0), (1, 1), (1, -1))
        for row in range(ROWS - 3 * down)
        for column in range(COLUMNS)
        if 0 <= column + 3 * right < COLUMNS
    ]
)
Choices = Callable[[np.ndarray], list[int]]  # from a board: 1 for the mover, -1 for the other


def legal(board: np.ndarray) -> list[int]:
    return np.flatnonzero(board[0] == 0).tolist()


def after(board: np.ndarray, column: int) -> np.ndarray:
    board = board.copy()
    board[np.flatnonzero(board[:, column] == 0)[-1], column] = 1
    return board


def winning(board: np.ndarray) -> list[int]:
    return [column for column in legal(board) if (after(board, column).ravel()[LINES].sum(1) == 4).any()]


def two_ahead(board: np.ndarray) -> list[int]:
    """The moves that win, or else those after which the other cannot win at once."""
    safe = [column for column in legal(board) if not winning(-after(board, column))]
    return winning(board) or safe or legal(board)


def wins(policy: Policy, seat: str, choices: Choices, rng: np.random.Generator) -> bool:
    env = raw_env()
    env.reset()
    policy.reset()
    while not any(env.terminations.values()):
        seen = env.observe(env.agent_selection)
        if env.agent_selection == seat:
            env.step(policy.act({seat: seen})[seat])
        else:
            env.step(int(rng.choice(choices(seen["observation"] @ np.array([1, -1])))))
    return env.rewards[seat] > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--games", type=int, default=500)
    options = parser.parse_args()
    policy, rng = load_policy(options.run), np.random.default_rng(0)
    for name, choices in (("random", legal), ("two ahead", two_ahead)):
        for seat in ("player_0", "player_1"):
            share = np.mean([wins(policy, seat, choices, rng) for _ in range(options.games)])
            print(f"As {seat} against {name}: {share:.1%}", flush=True)


if __name__ == "__main__":
    main()
