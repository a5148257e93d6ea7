"""Asking a language model about attempts: what RULER and pairwise judging share."""
