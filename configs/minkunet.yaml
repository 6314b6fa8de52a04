version: 1
description: SPVNAS's MinkUNet for SemanticKITTI. It gives class scores for each voxel.

params: {width: 0.5, classes: 19}

voxelize:
  size: 0.05
  features:
    - {field: x, expect: [-120, 120]}
    - {field: y, expect: [-120, 120]}
    - {field: z, expect: [-30, 30]}
    - {field: intensity, expect: [0, 1]}
  reduce: first
  arithmetic: float32
  rounding: nearest
  origin: min

blocks:
  residual:
    params: {out: , project: false}
    layers:
      - name: net
        layers:
          - {op: subm_conv, out: int($out * $width), kernel: 3}
          - {op: batch_norm}
          - {op: relu}
          - {op: subm_conv, out: int($out * $width), kernel: 3}
          - {op: batch_norm}
      - name: downsample
        from: input
        when: $project
        layers:
          - {op: subm_conv, out: int($out * $width), kernel: 1}
          - {op: batch_norm}
      - {name: add, op: add, from: [net, downsample]}
      - {name: relu, op: relu}
  encoder:
    params: {in: , out: }
    layers:
      - name: 0.net
        layers:
          - {op: conv, out: int($in * $width), kernel: 2, stride: 2}
          - {op: batch_norm}
          - {op: relu}
      - {block: residual, out: $out, project: $out - $in}
      - {block: residual, out: $out}
  decoder:
    params: {out: , undo: , skip: }
    layers:
      - name: 0.net
        layers:
          - {op: inverse_conv, out: int($out * $width), undo: $undo}
          - {op: batch_norm}
          - {op: relu}
      - {name: concat, op: concat, from: [0.net, $skip]}
      - {name: 1.0, block: residual, out: $out, project: true}
      - {name: 1.1, block: residual, out: $out}

layers:
  - name: stem
    layers:
      - {op: subm_conv, out: int(32 * $width), kernel: 3}
      - {op: batch_norm}
      - {op: relu}
      - {op: subm_conv, out: int(32 * $width), kernel: 3}
      - {op: batch_norm}
      - {op: relu}
  - {name: stage1, block: encoder, in: 32, out: 32}
  - {name: stage2, block: encoder, in: 32, out: 64}
  - {name: stage3, block: encoder, in: 64, out: 128}
  - {name: stage4, block: encoder, in: 128, out: 256}
  - {name: up1, block: decoder, out: 256, undo: stage4.0.net.0, skip: stage3}
  - {name: up2, block: decoder, out: 128, undo: stage3.0.net.0, skip: stage2}
  - {name: up3, block: decoder, out: 96, undo: stage2.0.net.0, skip: stage1}
  - {name: up4, block: decoder, out: 96, undo: stage1.0.net.0, skip: stem}
  - name: classifier
    layers:
      - {op: linear, out: $classes, bias: true}

classes:  # SemanticKITTI's.
  names: [car, bicycle, motorcycle, truck, other-vehicle, person, bicyclist, motorcyclist, road, parking,
          sidewalk, other-ground, building, fence, vegetation, trunk, terrain, pole, traffic-sign]
  ids: [10, 11, 15, 18, 20, 30, 31, 32, 40, 44, 48, 49, 50, 51, 70, 71, 72, 80, 81]
  asprs: [1, 1, 1, 1, 1, 1, 1, 1, 11, 11, 2, 2, 6, 1, 5, 5, 2, 1, 1]
