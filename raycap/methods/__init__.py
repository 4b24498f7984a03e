"""The ways in which a captioner learns. Each file has a loss, its term and its stage."""
