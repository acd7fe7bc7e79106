"""Regions: the ops around a large tensor that can run in pieces, so that the tensor is never made whole."""
