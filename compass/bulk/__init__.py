"""Answers the same questions for every row of a file."""
