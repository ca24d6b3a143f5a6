"""PettingZoo's, RLlib's and Gymnasium's envs behind one interface."""
