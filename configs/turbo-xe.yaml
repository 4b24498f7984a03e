# LSTM-XE in Huang et al.'s Table 2: equation 7, with CIDEr-D for the reward.
reward: cider
gamma: 0.0
