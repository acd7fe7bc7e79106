"""Checkpointing by calling a function again in the backward pass, which needs no rewrite of the graph."""
