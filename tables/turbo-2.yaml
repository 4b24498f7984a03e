title: Turbo learning with CIDEr-D for the reward (Huang et al. 2018, Table 2)
job: turbo
scores: [Bleu_4, CIDEr, ROUGE_L, METEOR, SPICE, IS]
headline: Turbo LSTM-RL
note: >-
  As in the paper, a baseline has its caption loss alone, so a difference holds the effect of the reward as well as the
  loop's. With --control reward it holds the loop's alone.
rows:
  - name: Baseline LSTM-XE
    config: ../configs/turbo-xe.yaml
    model: baseline
    published: [0.2684, 0.7362, 0.4937, 0.2193, 0.1663, 25.68]
  - name: Turbo LSTM-XE
    config: ../configs/turbo-xe.yaml
    model: turbo
    against: Baseline LSTM-XE
    published: [0.3033, 0.7473, 0.4942, 0.2195, 0.1721, 26.72]
  - name: Baseline LSTM-RL
    config: ../configs/turbo-rl.yaml
    model: baseline
    published: [0.2831, 0.7238, 0.4963, 0.2190, 0.1733, 25.68]
  - name: Turbo LSTM-RL
    config: ../configs/turbo-rl.yaml
    model: turbo
    against: Baseline LSTM-RL
    published: [0.3162, 0.7478, 0.4981, 0.2192, 0.1748, 26.83]
