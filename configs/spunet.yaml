version: 1
description: Pointcept's SpUNet-v1m1 for SemanticKITTI. It gives class scores for each voxel.

params: {width: 1, classes: 19}

voxelize:
  size: 0.05
  features:
    - {field: x, expect: [-120, 120]}
    - {field: y, expect: [-120, 120]}
    - {field: z, expect: [-30, 30]}
    - {field: intensity, expect: [0, 1]}
  reduce: first
  origin: min
  limits: {min: [-35.2, -35.2, -4], max: [35.2, 35.2, 2]}  # Pointcept clamps points to these.

blocks:
  unit:
    params: {op: conv, out: , kernel: 2, stride: 2}
    layers:
      - {op: $op, out: int($out * $width), kernel: $kernel, stride: $stride}
      - {op: batch_norm, eps: 1e-3}
      - {op: relu}
  up:
    params: {out: , undo: }
    layers:
      - {op: inverse_conv, out: int($out * $width), undo: $undo}
      - {op: batch_norm, eps: 1e-3}
      - {op: relu}
  residual:
    params: {out: , project: false}
    layers:
      - {name: conv1, op: subm_conv, out: int($out * $width), kernel: 3}
      - {name: bn1, op: batch_norm, eps: 1e-3}
      - {name: relu1, op: relu}
      - {name: conv2, op: subm_conv, out: int($out * $width), kernel: 3}
      - {name: bn2, op: batch_norm, eps: 1e-3}
      - name: proj
        from: input
        when: $project
        layers:
          - {op: subm_conv, out: int($out * $width), kernel: 1}
          - {op: batch_norm, eps: 1e-3}
      - {name: add, op: add, from: [bn2, proj]}
      - {name: relu2, op: relu}
  encoder:
    params: {out: , blocks: }
    layers:
      - {name: "block#", block: residual, out: $out, repeat: $blocks}
  decoder:
    params: {out: , skip: }
    layers:
      - {name: concat, op: concat, from: [input, $skip]}
      - {name: block0, block: residual, out: $out, project: true}
      - {name: block1, block: residual, out: $out}

layers:
  - {name: conv_input, block: unit, op: subm_conv, out: 32, kernel: 5, stride: 1}
  - {name: down.0, block: unit, out: 32}
  - {name: enc.0, block: encoder, out: 32, blocks: 2}
  - {name: down.1, block: unit, out: 64}
  - {name: enc.1, block: encoder, out: 64, blocks: 3}
  - {name: down.2, block: unit, out: 128}
  - {name: enc.2, block: encoder, out: 128, blocks: 4}
  - {name: down.3, block: unit, out: 256}
  - {name: enc.3, block: encoder, out: 256, blocks: 6}
  - {name: up.3, block: up, out: 256, undo: down.3.0}
  - {name: dec.3, block: decoder, out: 256, skip: enc.2}
  - {name: up.2, block: up, out: 128, undo: down.2.0}
  - {name: dec.2, block: decoder, out: 128, skip: enc.1}
  - {name: up.1, block: up, out: 96, undo: down.1.0}
  - {name: dec.1, block: decoder, out: 96, skip: enc.0}
  - {name: up.0, block: up, out: 96, undo: down.0.0}
  - {name: dec.0, block: decoder, out: 96, skip: conv_input}
  - {name: final, op: subm_conv, out: $classes, kernel: 1, bias: true}

classes:  # SemanticKITTI's.
  names: [car, bicycle, motorcycle, truck, other-vehicle, person, bicyclist, motorcyclist, road, parking,
          sidewalk, other-ground, building, fence, vegetation, trunk, terrain, pole, traffic-sign]
  ids: [10, 11, 15, 18, 20, 30, 31, 32, 40, 44, 48, 49, 50, 51, 70, 71, 72, 80, 81]
  asprs: [1, 1, 1, 1, 1, 1, 1, 1, 11, 11, 2, 2, 6, 1, 5, 5, 2, 1, 1]
