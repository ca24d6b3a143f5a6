"""The two tiers, or sources of detections: a simulator's pixels, and fast simulated keypoints."""
