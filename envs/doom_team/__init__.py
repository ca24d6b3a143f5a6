"""`doom-team`: players defend one spot together in ViZDoom, and see through a pretrained ResNet."""

from marl.envs.doom_team.env import DoomTeam

__all__ = ["DoomTeam"]
