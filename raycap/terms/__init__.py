"""The terms of a stage's loss. Each says which photos it reads and which settings decide it."""
