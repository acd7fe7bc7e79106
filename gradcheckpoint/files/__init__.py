"""Saved graphs: read a MetaGraph or a GraphDef without running it, and write it back with an edit."""
