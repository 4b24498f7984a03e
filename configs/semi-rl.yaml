# LSTM-RL in Huang et al.'s Table 3: equation 10.
captioned: 1000
reward: cider
gamma: 1.0
