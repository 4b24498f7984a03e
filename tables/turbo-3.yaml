title: Semi-supervised turbo learning (Huang et al. 2018, Table 3)
job: turbo
scores: [Bleu_4, CIDEr, ROUGE_L, METEOR, SPICE]
headline: Turbo LSTM-RL
rows:
  - name: Baseline LSTM-XE
    config: ../configs/semi-xe.yaml
    model: baseline
    published: [0.1036, 0.4331, 0.3462, 0.1864, 0.1231]
  - name: Turbo LSTM-XE
    config: ../configs/semi-xe.yaml
    model: turbo
    against: Baseline LSTM-XE
    published: [0.1832, 0.6841, 0.4174, 0.2071, 0.1432]
  - name: Baseline LSTM-RL
    config: ../configs/semi-rl.yaml
    model: baseline
    published: [0.1181, 0.4924, 0.3518, 0.1863, 0.1361]
  - name: Turbo LSTM-RL
    config: ../configs/semi-rl.yaml
    model: turbo
    against: Baseline LSTM-RL
    published: [0.1982, 0.6954, 0.4215, 0.2082, 0.1466]
