"""The public functions, their options, and the pipeline that runs the stages of a rewrite."""
