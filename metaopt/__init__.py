"""Meta-learning with many tasks."""
