"""The two sources of detections: a simulator's pixels, and a fast stand-in."""
