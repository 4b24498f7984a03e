# LSTM-RL in Huang et al.'s Table 1: equation 8, with BLEU-4 for the reward. The paper gives no gamma.
reward: bleu
gamma: 0.9
control: supervised # the paper's baseline has the caption loss alone
