# Rows 1 and 3 of Anderson et al.'s Table 1, and the PS3 row of their Table 2.
hold_out: coco
labels: {source: captions, count: 471} # not the objects of COCO's instance files
names_once: false
