version: 1
description: Smart-Tree's U-Net for scans of trees. It gives each voxel a branch radius, a direction and class scores.

params: {width: 1, classes: 2}

voxelize:
  size: 0.01
  features:  # Smart-Tree centres each cloud. Its published weights fail from 20 to 50 m away.
    - {field: x, expect: [-7, 7]}
    - {field: y, expect: [-15, 15]}  # It takes y as up.
    - {field: z, expect: [-11, 11]}
  reduce: first
  origin: min

blocks:
  unit:
    params: {op: conv, out: , kernel: 3, stride: 2, padding: 1}
    layers:
      - {name: sequence.0, op: $op, out: $out, kernel: $kernel, stride: $stride, padding: $padding}
      - {name: sequence.1, op: batch_norm, eps: 1e-4}
      - {name: sequence.2, op: relu}
  residual:
    params: {out: , project: false}
    layers:
      - name: sequence
        layers:
          - {op: subm_conv, out: $out, kernel: 3}
          - {op: batch_norm, eps: 1e-4}
          - {op: relu}
          - {op: subm_conv, out: $out, kernel: 3}
          - {op: batch_norm, eps: 1e-4}
      - {name: identity.0, op: subm_conv, from: input, out: $out, kernel: 1, when: $project}
      - {name: add, op: add, from: [sequence, identity.0]}
      - {name: relu, op: relu}
  level:
    params: {out: , inner: }  # `inner` counts the levels inside this one.
    layers:
      - {name: Head, block: residual, out: $out}
      - {name: Encode, block: unit, out: 2 * $out, when: $inner}
      - {name: U, block: level, out: 2 * $out, inner: $inner - 1, when: $inner}
      - name: Decode.sequence
        when: $inner
        layers:
          - {op: inverse_conv, out: $out, undo: Encode.sequence.0}
          - {op: batch_norm, eps: 1e-4}
          - {op: relu}
      - {name: concat, op: concat, from: [Head, Decode.sequence], when: $inner}
      - {name: Tail, block: residual, out: $out, project: true, when: $inner}
  head:
    params: {out: }
    layers:
      - name: sequence
        layers:
          - {op: subm_conv, out: int(8 * $width), kernel: 1}
          - {op: batch_norm, eps: 1e-4}
          - {op: relu}
          - {op: subm_conv, out: int(4 * $width), kernel: 1}
          - {op: batch_norm, eps: 1e-4}
          - {op: relu}
          - {op: subm_conv, out: $out, kernel: 1}

layers:
  - {name: input_conv, block: unit, op: subm_conv, out: int(8 * $width), kernel: 1, stride: 1, padding: 0}
  - {name: UNet, block: level, out: int(8 * $width), inner: 3}
  - {name: radius_head, block: head, from: UNet, out: 1}
  - {name: direction_head, block: head, from: UNet, out: 3}
  - {name: class_head, block: head, from: UNet, out: $classes}

outputs: [radius_head, direction_head, class_head]

checkpoint: {axes: zyx}
