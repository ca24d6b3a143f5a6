"""The `self_play` setting."""

from typing import Annotated

from pydantic import Field

from marl.schema import values as kinds
from marl.schema.section import Section, setting


class SelfPlay(Section):
    """How past policies are kept, and how often they are played against."""

    past_share: Annotated[kinds.Fraction, Field(gt=0)] = setting(
        0.5,
        "The share of episodes in which one group plays against past policies. In the others, all groups "
        "learn.",
    )
    pool_size: Annotated[kinds.Count, Field(ge=3, le=1000)] = setting(
        20, "The largest number of past policies in the pool."
    )
    snapshot_every: kinds.PositiveCount | None = setting(
        None,
        "Env steps between snapshots for the pool. Default: a twentieth of the steps so far, and at least "
        "2,000.",
    )
