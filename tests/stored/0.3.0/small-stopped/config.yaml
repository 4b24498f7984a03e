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
  revision: null
  size: 32
  pretrained: false
  grid: 1
  features: null
captioner:
  kind: lstm
  embedding: 96
  hidden: 12
  attention: 128
  dropout: 0.1
  feature_dropout: 0.1
  min_count: 1
  vectors: /tmp/raycap-0.3.0/vectors.txt
  tied: true
search:
  beam_size: 5
  max_words: 16
  length_penalty: 0.5
  min_words: 0
  block_repeats: false
xe:
  steps: 4
  batch_size: 8
  learning_rate: 0.003
  weight_decay: 0.05
base: null
revision: null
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
  min_words: 6
  block_repeats: true
  names_once: true
ps3:
  steps: 4
  batch_size: 8
  learning_rate: 0.0015
  weight_decay: 0.05
  partial_share: 0.2
  embedding_speed: 0.1
  contrast: 3.0
  name_weight: 1.0
  balance: true
  optimiser: adamw
labelled:
- /tmp/raycap-0.3.0/photos/labelled
unlabelled:
- /tmp/raycap-0.3.0/photos/bare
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
  batch_size: 8
  learning_rate: 0.0003
  weight_decay: 0.05
draws: features
pick: false
picks:
  steps: 4
  batch_size: 8
  learning_rate: 0.0015
  weight_decay: 0.05
  rounds: 2
  samples: 24
  kept: 2
  sharpness: 60.0
  jury: 10000
