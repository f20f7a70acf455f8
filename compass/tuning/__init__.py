"""Fits a version to labelled cases without changing its weights."""
