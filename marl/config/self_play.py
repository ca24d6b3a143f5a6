"""The `self_play` setting."""

from typing import Annotated

from pydantic import Field

from marl.schema import values as kinds
from marl.schema.section import Section, setting


class SelfPlay(Section):
    """How past policies are kept and met."""

    past_share: Annotated[kinds.Fraction, Field(gt=0)] = setting(
        0.5, "The share of episodes in which one group meets past policies. In the rest, all groups learn."
    )
    pool_size: Annotated[kinds.Count, Field(ge=3, le=1000)] = setting(
        20, "The most past versions that are kept."
    )
    snapshot_every: kinds.PositiveCount | None = setting(
        None, "Env steps between two versions. Default: a twentieth of those so far, and 2,000 at least."
    )
