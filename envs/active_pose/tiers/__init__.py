"""The two sources of sightings: a simulator's pixels, and a fast stand-in."""
