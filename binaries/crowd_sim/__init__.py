"""`marl-crowd-sim`: people walking on open ground, served over UnrealCV."""
