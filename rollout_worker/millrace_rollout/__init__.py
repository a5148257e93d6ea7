"""Task in, group of trajectories out."""
