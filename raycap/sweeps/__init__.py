"""Many runs of one job, with settings from a search space."""
