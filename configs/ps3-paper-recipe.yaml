# Anderson et al. (2018), section 4, with any preset's networks.
rule: {require_new: false, forbid_absent: false}
completion: {beam_size: 5, noise: 0.0, min_words: 0, block_repeats: false}
ps3:
  steps: 5000
  batch_size: 100
  partial_share: 0.5
  optimiser: sgd
  learning_rate: 0.001
  weight_decay: 0.0
  contrast: 0.0
  balance: false
names_once: false
