# LSTM-XE in Huang et al.'s Table 2: equation 7, with CIDEr-D for the reward.
reward: cider
gamma: 0.0
control: supervised # the paper's baseline has the caption loss alone
