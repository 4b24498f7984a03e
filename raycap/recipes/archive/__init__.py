"""What `raycap train` makes of a user's photos before any long work. It needs neither torch nor Ray."""
