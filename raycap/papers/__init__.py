"""What only the experiments of the two papers use. Nothing but the command line imports it."""
