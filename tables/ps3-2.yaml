# The paper prints each figure times 100, and its figures are from the test part. The first seven rows are other
# systems, which raycap does not train.
title: Novel object captioning (Anderson et al. 2018, Table 2)
job: ps3
scores: [F1, CIDEr_out, METEOR_out, SPICE_out, CIDEr_in, METEOR_in, SPICE_in]
headline: PS3
protocol:
  about: >-
    The paper trains on COCO 2014 with 471 labels from its captions, and scores the test half of val2014
    (20,252 images). `raycap coco-half COCO coco2014_cocoid.val_test.txt` writes that --data file; the list is
    in github.com/LisaAnne/DCC.
  scored_images: "754bb467544d5b89"
  settings: {hold_out: coco, labels.source: captions, labels.count: 471, labelled: null, max_images: null}
note: >-
  The labels are the 471 commonest content words as raycap counts them, unless --labels.words gives the paper's
  list. The paper's captioner sees bottom-up features (--backbone.features) and learns with the `paper` preset's recipe.
rows:
  - name: DCC
    published: [0.398, 0.591, 0.210, 0.134, 0.772, 0.230, 0.159]
  - name: NOC
    published: [0.488, null, 0.213, null, null, null, null]
  - name: C-LSTM
    published: [0.557, null, 0.230, null, null, null, null]
  - name: LRCN + CBS, VGG-16
    published: [0.540, 0.779, 0.233, 0.159, 0.863, 0.245, 0.180]
  - name: LRCN + CBS, ResNet-50
    published: [0.533, 0.776, 0.236, 0.164, 0.880, 0.249, 0.184]
  - name: NBT
    published: [0.485, 0.770, 0.228, 0.157, 0.874, 0.243, 0.175]
  - name: NBT + CBS
    published: [0.703, 0.860, 0.241, 0.174, 0.921, 0.250, 0.180]
  - name: PS3
    config: ../configs/ps3-held-out.yaml
    model: ps3
    published: [0.630, 0.945, 0.254, 0.179, 1.011, 0.259, 0.190]
