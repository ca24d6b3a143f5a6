"""Adapters that give PettingZoo, RLlib and Gymnasium envs one interface."""
