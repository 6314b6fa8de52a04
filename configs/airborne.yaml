version: 1
description: A small U-Net, trained on real and simulated surveys, that classifies airborne lidar.
weights: airborne.safetensors
expects: survey

params: {classes: 10}

voxelize:
  size: [0.5, 0.5, 0.125]
  origin: lowest  # So a shift in z changes nothing.
  optional: [return_number, number_of_returns]
  # Where the points lie within their voxel, and how many of their pulses went on further.
  features:
    - 1
    - x % 0.5 * 4 - 1
    - y % 0.5 * 4 - 1
    - z % 0.125 * 16 - 1
    - z % 0.5 * 4 - 1
    - 0 < return_number < number_of_returns

blocks:
  unit:
    params: {out: }
    layers:
      - {name: conv, op: subm_conv, out: $out, kernel: 3}
      - {name: norm, op: batch_norm}
      - {name: relu, op: relu}
  residual:
    params: {out: }
    layers:
      - {name: conv, op: subm_conv, out: $out, kernel: 3}
      - {name: norm, op: batch_norm}
      - {name: add, op: add, from: [norm, input]}
      - {name: relu, op: relu}
  down:
    params: {out: , stride: 2, depth: 1}
    layers:
      - {name: conv, op: conv, out: $out, kernel: $stride, stride: $stride}
      - {name: norm, op: batch_norm}
      - {name: relu, op: relu}
      - {name: mix, block: residual, out: $out, repeat: $depth}
  up:
    params: {out: , undo: , skip: }
    layers:
      - {name: conv, op: inverse_conv, out: $out, undo: $undo}
      - {name: norm, op: batch_norm}
      - {name: add, op: add, from: [norm, $skip]}
      - {name: relu, op: relu}
      - {name: mix, block: residual, out: $out}
  context:  # How far each site lies above the floor, from its own column to 100 m around.
    params: {out: }
    layers:
      - {name: floor, op: height_above_floor, widths: [1, 3, 7, 15, 29, 51], scale: 3}
      - {name: filled, op: height_above_floor, from: input, widths: [1, 15, 45], fill: 3, scale: 12}
      - {name: pits, op: height_above_floor, from: input, widths: [1], fill: 7, scale: 2}
      - {name: all, op: concat, from: [input, floor, filled, pits]}
      - {name: hidden, op: linear, out: $out, bias: true}
      - {name: relu, op: relu}
      - {name: out, op: linear, out: $out}
      - {name: add, op: add, from: [out, input]}

# Coarse voxels grow taller, so that neighbours on a slope, and a roof and its ground, still touch.
layers:
  - {name: stem, block: unit, out: 16}
  - {name: down1, block: down, out: 24, stride: [2, 2, 4]}  # 1 x 1 x 0.5 m
  - {name: down2, block: down, out: 32}                     # 2 x 2 x 1 m
  - {name: context, block: context, out: 32}
  - {name: down3, block: down, out: 40, stride: [2, 2, 3], depth: 2}  # 4 x 4 x 3 m
  - {name: down4, block: down, out: 48, stride: [2, 2, 3], depth: 2}  # 8 x 8 x 9 m
  - {name: down5, block: down, out: 48, depth: 3}           # 16 x 16 x 18 m
  - {name: up5, block: up, out: 48, undo: down5.conv, skip: down4}
  - {name: up4, block: up, out: 40, undo: down4.conv, skip: down3}
  - {name: up3, block: up, out: 32, undo: down3.conv, skip: context}
  - {name: up2, block: up, out: 24, undo: down2.conv, skip: down1}
  - {name: up1, block: up, out: 16, undo: down1.conv, skip: stem}
  - {name: scores, op: linear, out: $classes, bias: true}

classes:
  names: [ground, low vegetation, medium vegetation, high vegetation, building, other,
          low noise, high noise, wire, tower]
  asprs: [2, 3, 4, 5, 6, 1, 7, 18, 14, 15]
  truth: [[2, 8, 11], [3], [4], [5], [6], [1, 17], [7], [18], [13, 14], [15, 16]]
  consistent_ground: true

training: {batch: 3, voxels: 14000, tilt: 0.02, scale: 0.15, shift: 150, thin: 0.01}
