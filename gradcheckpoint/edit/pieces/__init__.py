"""Build the nodes of a region that runs in pieces: its loops, and the shapes of the tensors that are never made."""
