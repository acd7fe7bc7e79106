"""The immutable graph that every stage works on, with its lint and its text dump."""
