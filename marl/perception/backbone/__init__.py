"""The `perception` setting: a published vision model that turns an env's frames into features."""
