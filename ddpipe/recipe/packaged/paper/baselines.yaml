# Table 5, with SkyLadder beside it. `iclm` needs the extra of that name.
extends: _common.yaml
name: paper-baselines
schedule:
  curriculum: grow-p2
  cycles: 8
compare:
  arms: {decompose: null, concat: null, concat-masked: null, best-fit: null, skyladder: null, iclm: null}
