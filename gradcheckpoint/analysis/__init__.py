"""Analyses. Each takes a graph, with the tables found before it, and returns a table."""
