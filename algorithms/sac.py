"""MASAC: soft actor-critic with a critic of the whole team."""

from marl.algorithms.registry import register_algorithm

MASAC = register_algorithm(
    "masac",
    based_on="masac",
    description="Soft actor-critic, whose critic sees the state, every observation and every action.",
)
MASACConfig = MASAC.config_class
