# LSTM-RL in Huang et al.'s Table 2: equation 8, with CIDEr-D for the reward. The paper gives no gamma.
reward: cider
gamma: 0.9
control: supervised # the paper's baseline has the caption loss alone
