"""Compass on Ray Serve."""
