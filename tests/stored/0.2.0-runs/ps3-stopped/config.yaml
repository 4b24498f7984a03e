format: 1
data: /tmp/raycap-0.2.0/data
max_images: 480
max_skipped: 0.05
min_object_size: 0.05
min_confidence: 0.7
workers: null
device: auto
precision: float32
retries: 0
wait_minutes: 0.0
gamma: 0.0
reward: cider
samples: 5
label_smoothing: 0.0
captions_per_image: 2
preset: smoke
seed: 0
pretraining_seed: null
java_metrics: false
checkpoints:
  minutes: 5.0
  keep: 2
backbone:
  name: test_convnext.r160_in1k
  size: 32
  pretrained: false
  grid: 1
  features: null
captioner:
  kind: lstm
  embedding: 8
  hidden: 12
  attention: 128
  dropout: 0.1
  feature_dropout: 0.1
  min_count: 1
  vectors: /tmp/raycap-0.2.0/vectors.txt
  tied: true
search:
  beam_size: 5
  max_words: 10
  length_penalty: 0.5
  min_words: 0
  block_repeats: false
xe:
  steps: 8
  batch_size: 8
  learning_rate: 0.003
  weight_decay: 0.05
actors: 0
actor_gpus: 0.0
labelled: null
classes: null
hold_out: star
synonyms: null
start: null
table: false
labels:
  source: auto
  words: null
  count: 471
  stems: true
  rare_below: 20
rule:
  drawn: 3
  mentioned: 2
  require_new: true
  forbid_absent: true
completion:
  mode: online
  rounds: 3
  staleness: 8
  noise: 0.75
  beam_size: 2
  min_words: 3
  block_repeats: true
ps3:
  steps: 8
  batch_size: 16
  learning_rate: 0.0015
  weight_decay: 0.05
  partial_share: 0.25
  embedding_speed: 0.1
  contrast: 3.0
  balance: true
  optimiser: adamw
predictor:
  steps: 20
  batch_size: 128
  learning_rate: 0.005
  weight_decay: 0.05
