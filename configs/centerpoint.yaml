version: 1
description: CenterPoint's backbone for nuScenes (OpenPCDet's VoxelResBackBone8x). It ends in a bird's-eye view.
sweeps: 10
sweep_period: 0.05

params: {width: 1, bias: true}

voxelize:
  size: [0.075, 0.075, 0.2]
  range: [-54, -54, -5, 54, 54, 3]
  shape: [1440, 1440, 41]  # One more layer than the range has, so that z ends at 2.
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
    params: {out: , kernel: 3, stride: 2, padding: 1}
    layers:
      - {op: conv, out: int($out * $width), kernel: $kernel, stride: $stride, padding: $padding}
      - {op: batch_norm, eps: 1e-3}
      - {op: relu}
  residual:
    params: {out: }
    layers:
      - {name: conv1, op: subm_conv, out: int($out * $width), kernel: 3, bias: $bias}
      - {name: bn1, op: batch_norm, eps: 1e-3}
      - {name: relu1, op: relu}
      - {name: conv2, op: subm_conv, out: int($out * $width), kernel: 3, bias: $bias}
      - {name: bn2, op: batch_norm, eps: 1e-3}
      - {name: add, op: add, from: [bn2, input]}
      - {name: relu2, op: relu}
  stage:
    params: {out: , padding: 1}
    layers:
      - {block: down, out: $out, padding: $padding}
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
  - {name: conv4, block: stage, out: 128, padding: [1, 1, 0]}
  - {name: conv_out, block: down, out: 128, kernel: [1, 1, 3], stride: [1, 1, 2], padding: 0}
  - {name: bev, op: bev, reduce: stack}

outputs: [conv_out, bev]

checkpoint:
  axes: zyx
  names:
    mmdetection3d:  # There a stage ends with the strided layer.
      biases: false
      rename:
        conv1: encoder_layers.encoder_layer1
        conv2.0: encoder_layers.encoder_layer1.2
        conv2.1: encoder_layers.encoder_layer2.0
        conv2.2: encoder_layers.encoder_layer2.1
        conv3.0: encoder_layers.encoder_layer2.2
        conv3.1: encoder_layers.encoder_layer3.0
        conv3.2: encoder_layers.encoder_layer3.1
        conv4.0: encoder_layers.encoder_layer3.2
        conv4.1: encoder_layers.encoder_layer4.0
        conv4.2: encoder_layers.encoder_layer4.1
