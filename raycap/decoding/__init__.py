"""Ways to get captions out of a captioner."""
