"""Sentence encoders: small frozen models that map a text to one embedding."""
