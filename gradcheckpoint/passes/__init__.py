"""Passes. Each returns a new graph that computes the same values, and makes recomputation safe or lets it pay."""
