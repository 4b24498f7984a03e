title: Turbo learning with BLEU-4 for the reward (Huang et al. 2018, Table 1)
job: turbo
scores: [Bleu_4, CIDEr, ROUGE_L, METEOR, SPICE, IS]
headline: Turbo LSTM-RL
note: >-
  As in the paper, a baseline has its caption loss alone, so a difference holds the effect of the reward as well as the
  loop's. With --control reward it holds the loop's alone.
rows:
  - name: Baseline LSTM-XE
    config: ../configs/turbo-xe-bleu.yaml
    model: baseline
    published: [0.2684, 0.7362, 0.4937, 0.2193, null, 25.68]
  - name: Turbo LSTM-XE
    config: ../configs/turbo-xe-bleu.yaml
    model: turbo
    against: Baseline LSTM-XE
    published: [0.3168, 0.7364, 0.4938, 0.2196, null, 26.69]
  - name: Baseline LSTM-RL
    config: ../configs/turbo-rl-bleu.yaml
    model: baseline
    published: [0.2831, 0.7238, 0.4963, 0.2190, 0.1733, 25.68]
  - name: Turbo LSTM-RL
    config: ../configs/turbo-rl-bleu.yaml
    model: turbo
    against: Baseline LSTM-RL
    published: [0.3183, 0.7327, 0.4974, 0.2191, 0.1735, 26.88]
