"""RULER: a language model scores attempts, with no labels and no reward code."""
