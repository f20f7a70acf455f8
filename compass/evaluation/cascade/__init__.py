"""A cascade's coverage, errors and cost, beside those of its fallback alone."""
