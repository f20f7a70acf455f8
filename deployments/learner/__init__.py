"""The learner: it owns the learning directory, and fits, certifies and promotes heads."""
