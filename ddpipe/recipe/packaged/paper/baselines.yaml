# Table 5, with SkyLadder in place of ICLM, which needs embeddings of the documents.
extends: _common.yaml
name: paper-baselines
schedule:
  curriculum: grow-p2
  cycles: 8
