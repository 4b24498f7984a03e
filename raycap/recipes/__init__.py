"""Each job as a function from its settings and its photos to a list of stages."""
