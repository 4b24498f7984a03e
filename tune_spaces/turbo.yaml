# L = beta2 (alpha - r) + (1 - beta2) (beta1 alpha + (1 - beta1) (gamma L_RL + (1 - gamma) L_XE))
# Gamma acts through (1 - beta2) (1 - beta1), so both betas stay below 1.
job: turbo
trials: 12
metric: CIDEr
space:
  beta1: {low: 0.1, high: 0.9}
  beta2: {low: 0.1, high: 0.9}
  gamma: {low: 0.0, high: 1.0}
