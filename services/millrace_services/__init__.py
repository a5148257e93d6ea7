"""Infrastructure that more than one stage needs."""
