version: 1
description: SECOND's backbone for KITTI (OpenPCDet's VoxelBackBone8x). It ends in a bird's-eye view.

params: {width: 1}

voxelize:
  size: [0.05, 0.05, 0.1]
  range: [0, -40, -3, 70.4, 40, 1]
  shape: [1408, 1600, 41]  # One more layer than the range has, so that z ends at 2.
  features: [x, y, z, {field: intensity, expect: [0, 1]}]
  arithmetic: float32
  max_points: 5
  max_voxels: 40000

blocks:
  subm:
    params: {out: }
    layers:
      - {op: subm_conv, out: int($out * $width), kernel: 3}
      - {op: batch_norm, eps: 1e-3}
      - {op: relu}
  down:
    params: {out: , kernel: 3, stride: 2, padding: 1}
    layers:
      - {op: conv, out: int($out * $width), kernel: $kernel, stride: $stride, padding: $padding}
      - {op: batch_norm, eps: 1e-3}
      - {op: relu}
  stage:
    params: {out: , padding: 1}
    layers:
      - {block: down, out: $out, padding: $padding}
      - {block: subm, out: $out}
      - {block: subm, out: $out}

layers:
  - {name: conv_input, block: subm, out: 16}
  - {name: conv1, block: subm, out: 16, repeat: 1}
  - {name: conv2, block: stage, out: 32}
  - {name: conv3, block: stage, out: 64}
  - {name: conv4, block: stage, out: 64, padding: [1, 1, 0]}
  - {name: conv_out, block: down, out: 128, kernel: [1, 1, 3], stride: [1, 1, 2], padding: 0}
  - {name: bev, op: bev, reduce: stack}

outputs: [conv_out, bev]

checkpoint:
  axes: zyx
  names:
    mmdetection3d:
      rename:
        conv1: encoder_layers.encoder_layer1
        conv2: encoder_layers.encoder_layer2
        conv3: encoder_layers.encoder_layer3
        conv4: encoder_layers.encoder_layer4
