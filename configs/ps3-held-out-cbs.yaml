# All rows of Anderson et al.'s Table 1: also decoding with labels, and the upper bound with every caption.
hold_out: coco
table: true
labels: {source: captions, count: 471} # not the objects of COCO's instance files
names_once: false
