# LSTM-XE in Huang et al.'s Table 3: equation 9.
captioned: 1000
gamma: 0.0
