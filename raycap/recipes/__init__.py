"""Each job as its settings and a short list of stages."""
