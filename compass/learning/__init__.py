"""Learns encoder heads from live traffic, within an error budget. It needs no torch."""
