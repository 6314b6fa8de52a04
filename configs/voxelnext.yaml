version: 1
description: VoxelNeXt's backbone for nuScenes (OpenPCDet). It ends in a bird's-eye view.
sweeps: 10
sweep_period: 0.05

params: {width: 1}

voxelize:
  size: [0.075, 0.075, 0.2]
  range: [-54, -54, -5, 54, 54, 3]
  shape: [1440, 1440, 41]  # One more layer than the range has, as in OpenPCDet.
  features:
    - x
    - y
    - z
    - {field: intensity, expect: [0, 255]}
    - {field: time, expect: [0, 0.5]}  # Seconds before the newest sweep: 0 for a single one.
  arithmetic: float32
  max_points: 10
  max_voxels: 160000

blocks:
  down:
    params: {out: , stride: 2}
    layers:
      - {op: conv, out: int($out * $width), kernel: 3, stride: $stride, padding: 1}
      - {op: batch_norm, eps: 1e-3}
      - {op: relu}
  residual:
    params: {out: }
    layers:
      - {name: conv1, op: subm_conv, out: int($out * $width), kernel: 3, bias: true}
      - {name: bn1, op: batch_norm, eps: 1e-3}
      - {name: relu1, op: relu}
      - {name: conv2, op: subm_conv, out: int($out * $width), kernel: 3, bias: true}
      - {name: bn2, op: batch_norm, eps: 1e-3}
      - {name: add, op: add, from: [bn2, input]}
      - {name: relu2, op: relu}
  stage:
    params: {out: }
    layers:
      - {block: down, out: $out}
      - {block: residual, out: $out}
      - {block: residual, out: $out}

layers:
  - name: conv_input
    layers:
      - {op: subm_conv, out: int(16 * $width), kernel: 3}
      - {op: batch_norm, eps: 1e-3}
      - {op: relu}
  - {name: conv1, block: residual, out: 16, repeat: 2}
  - {name: conv2, block: stage, out: 32}
  - {name: conv3, block: stage, out: 64}
  - {name: conv4, block: stage, out: 128}
  - {name: conv5, block: stage, out: 128}
  - {name: conv6, block: stage, out: 128}
  - name: merge  # The last three stages, summed on conv4's grid and seen from above.
    layers:
      - {name: fine5, op: rescale, from: conv5, factor: 2}
      - {name: fine6, op: rescale, from: conv6, factor: 4}
      - {name: add, op: add, from: [conv4, fine5, fine6]}
      - {name: bev, op: bev, reduce: sum}
  - {name: conv_out, block: down, out: 128, stride: 1}
  - name: shared_conv
    layers:
      - {op: subm_conv, out: int(128 * $width), kernel: 3, bias: true}
      - {op: batch_norm}
      - {op: relu}

checkpoint: {axes: zyx}
