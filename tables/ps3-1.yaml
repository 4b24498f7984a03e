# The paper prints each figure times 100.
title: Training and decoding with labels (Anderson et al. 2018, Table 1)
job: ps3
scores: [F1, CIDEr_out, METEOR_out, SPICE_out, CIDEr_in, METEOR_in, SPICE_in]
headline: PS3
protocol:
  about: >-
    The paper trains on COCO 2014 with 471 labels from its captions, and scores the validation half of val2014
    (20,252 images). `raycap coco-half COCO coco2014_cocoid.val_val.txt` writes that --data file; the list is
    in github.com/LisaAnne/DCC.
  scored_images: "a10bab18f6229054"
  settings: {hold_out: coco, labels.source: captions, labels.count: 471, labelled: null, max_images: null}
note: >-
  The labels are the 471 commonest content words as raycap counts them, unless --labels.words gives the paper's
  list. The paper's captioner sees bottom-up features (--backbone.features) and learns with the `paper` preset's recipe.
rows:
  - name: Baseline
    config: ../configs/ps3-held-out.yaml
    model: baseline
    published: [0.000, 0.695, 0.221, 0.144, 1.086, 0.265, 0.199]
  - name: Baseline + CBS
    config: ../configs/ps3-held-out-cbs.yaml
    model: baseline_cbs
    published: [0.269, 0.748, 0.231, 0.159, 1.024, 0.262, 0.197]
  - name: PS3
    config: ../configs/ps3-held-out.yaml
    model: ps3
    against: Baseline
    published: [0.634, 0.943, 0.255, 0.183, 1.012, 0.259, 0.189]
  - name: PS3 + CBS
    config: ../configs/ps3-held-out-cbs.yaml
    model: ps3_cbs
    against: Baseline + CBS
    published: [0.624, 0.925, 0.252, 0.182, 0.995, 0.259, 0.191]
  - name: Baseline + CBS on true labels
    config: ../configs/ps3-held-out-cbs.yaml
    model: baseline_cbs_true
    published: [0.304, 0.825, 0.245, 0.180, 1.097, 0.279, 0.223]
  - name: PS3 + CBS on true labels
    config: ../configs/ps3-held-out-cbs.yaml
    model: ps3_cbs_true
    against: Baseline + CBS on true labels
    published: [0.650, 0.955, 0.264, 0.201, 1.066, 0.275, 0.217]
  - name: All captions
    config: ../configs/ps3-held-out-cbs.yaml
    model: all_captions
    published: [0.690, 1.115, 0.270, 0.201, 1.095, 0.267, 0.200]
