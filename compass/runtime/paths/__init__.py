"""Backticked paths: a question about one item of a collection is read without the other items.

Pinned versions depend on every rule and pattern in this package, so they can never change.
"""
