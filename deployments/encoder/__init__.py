"""The sentence encoder's deployment, which the versions that pin it share."""
