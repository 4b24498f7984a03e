# F1 alone would reward naming new objects at any cost to the rest of the caption.
job: ps3
trials: 12
metric: [F1, CIDEr]
space:
  ps3.partial_share: {low: 0.04, high: 0.25, log: true}
  ps3.contrast: {low: 0.0, high: 6.0}
  completion.noise: {low: 0.2, high: 1.2}
  rule.mentioned: [1, 2, 3]
