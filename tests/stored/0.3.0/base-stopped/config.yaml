format: 1
data:
- /tmp/raycap-0.3.0/photos/captioned
max_images: 24
max_skipped: 0.05
min_object_size: 0.05
min_confidence: 0.7
photo_column: auto
caption_column: auto
label_column: auto
workers: null
threads: null
device: auto
precision: float32
retries: 3
wait_minutes: 0.0
gamma: 1.0
reward: cider
samples: 5
label_smoothing: 0.0
captions_per_image: 5
preset: smoke
seed: 0
pretraining_seed: null
java_metrics: false
checkpoints:
  minutes: 5.0
  keep: 2
backbone:
  name: resnet18.a1_in1k
  revision: null
  size: 96
  pretrained: true
  grid: 1
  features: null
captioner:
  kind: lstm
  embedding: 96
  hidden: 96
  attention: 128
  dropout: 0.1
  feature_dropout: 0.1
  min_count: 5
  vectors: null
  tied: true
search:
  beam_size: 3
  max_words: 14
  length_penalty: 0.0
  min_words: 0
  block_repeats: false
xe:
  steps: 4
  batch_size: 4
  learning_rate: 0.0004
  weight_decay: 0.0
base: /tmp/raycap-0.3.0/base
revision: 83086155722ad7f9
prompt: Describe the image in one short sentence.
lora:
  rank: 8
  alpha: 16
actors: 0
actor_gpus: 0.0
start: null
synonyms: null
wording: null
anchor: 0.8
names_once: true
labels:
  source: auto
  words: null
  count: 471
  stems: true
  rare_below: 20
rule:
  drawn: 1
  mentioned: 1
  require_new: true
  forbid_absent: false
completion:
  mode: offline
  rounds: 1
  staleness: 8
  noise: 0.0
  beam_size: 2
  min_words: 8
  block_repeats: false
  names_once: false
ps3:
  steps: 4
  batch_size: 8
  learning_rate: 0.0006
  weight_decay: 0.0
  partial_share: 0.75
  embedding_speed: 0.1
  contrast: 1.0
  name_weight: 4.0
  balance: true
  optimiser: adamw
labelled:
- /tmp/raycap-0.3.0/photos/labelled
unlabelled: []
learn_from: null
trusted_share: 0.75
no_control: false
max_validation: null
teacher:
  share: 0.7
  ridge: 2.0
  memory: 10000
loop:
  steps: 4
  batch_size: 4
  learning_rate: 0.0001
  weight_decay: 0.0
draws: features
pick: false
picks:
  steps: 600
  batch_size: 64
  learning_rate: 0.0015
  weight_decay: 0.05
  rounds: 2
  samples: 24
  kept: 2
  sharpness: 60.0
  jury: 10000
