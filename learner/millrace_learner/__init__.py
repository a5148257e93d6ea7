"""Scored groups in, weights out."""
