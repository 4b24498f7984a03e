# LSTM-XE in Huang et al.'s Table 1: equation 7, with BLEU-4 for the reward.
reward: bleu
gamma: 0.0
control: supervised # the paper's baseline has the caption loss alone
