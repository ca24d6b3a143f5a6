"""Joining an env's fragments back together, so that returns and memories span them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from marl.sampling.batch import Batch, map_columns
from marl.sampling.rollout import Rollout


def stitched(parts: Sequence[Rollout]) -> Rollout:
    """One rollout of the parts, in which each env's rows follow one another."""
    rollout = Rollout.join(parts)
    streams = {name: _stitched(stream) for name, stream in rollout.streams.items()}
    return replace(rollout, streams=streams, seconds={})


def _stitched(stream: Batch[np.ndarray]) -> Batch[np.ndarray]:
    seam, fresh = stream["seam"].copy(), stream["fresh"].copy()
    chains: list[list[int]] = []
    open_chains: dict[int, list[int]] = {}  # by the seam that they end in
    start = 0
    for last in np.flatnonzero(seam > 0).tolist():
        if (chain := open_chains.pop(-int(seam[start]), None)) is None:
            chains.append(chain := [])
        else:
            chain.pop()  # it only stood in for this piece's first row
            seam[start], fresh[start] = 0, False
        chain += range(start, last + 1)
        if not fresh[last]:
            open_chains[int(seam[last])] = chain
        start = last + 1
    order = np.concatenate(chains)
    return map_columns(lambda column: column[order], stream | {"seam": seam, "fresh": fresh})
