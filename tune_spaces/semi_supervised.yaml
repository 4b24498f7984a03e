# An unlabelled photo costs beta1 alpha + (1 - beta1) ((1 - gamma) XE - gamma CIDEr).
job: turbo
trials: 12
metric: CIDEr
settings:
  captioned: 1000
space:
  beta1: {low: 0.5, high: 0.98}
  gamma: {low: 0.0, high: 1.0}
  turbo.learning_rate: {low: 2.0e-5, high: 5.0e-4, log: true}
