version: 1
description: A small U-Net, trained on simulation, that labels a spinning lidar's street scan.
weights: street.safetensors
expects: sweep

params: {classes: 5}

voxelize:
  size: [0.2, 0.2, 0.1]
  # Where the points lie within their voxel. No feature tells how high the sensor is.
  features:
    - 1
    - x % 0.2 * 10 - 1
    - y % 0.2 * 10 - 1
    - z % 0.1 * 20 - 1
    - (z % 0.1 * 20 - 1) * (z % 0.1 * 20 - 1)

blocks:
  unit:
    params: {out: }
    layers:
      - {name: conv, op: subm_conv, out: $out, kernel: 3}
      - {name: norm, op: batch_norm}
      - {name: relu, op: relu}
  down:
    params: {out: }
    layers:
      - {name: conv, op: conv, out: $out, kernel: 2, stride: 2}
      - {name: norm, op: batch_norm}
      - {name: relu, op: relu}
      - {name: mix, block: unit, out: $out}
  up:
    params: {out: , undo: , skip: }
    layers:
      - {name: conv, op: inverse_conv, out: $out, undo: $undo}
      - {name: norm, op: batch_norm}
      - {name: add, op: add, from: [norm, $skip]}
      - {name: relu, op: relu}
      - {name: mix, block: unit, out: $out}
  context:  # How far each site lies above the floor, from its own column to 20 m around.
    params: {out: }
    layers:
      - {name: floor, op: height_above_floor, widths: [1, 3, 9, 25], fill: 3, scale: 4}
      - {name: all, op: concat, from: [input, floor]}
      - {name: hidden, op: linear, out: $out, bias: true}
      - {name: relu, op: relu}
      - {name: out, op: linear, out: $out}
      - {name: add, op: add, from: [out, input]}

layers:
  - {name: stem, block: unit, out: 24}
  - {name: down1, block: down, out: 32}
  - {name: down2, block: down, out: 48}
  - {name: context, block: context, out: 48}
  - {name: down3, block: down, out: 64}
  - {name: down4, block: down, out: 80}
  - {name: middle, block: unit, out: 80}
  - {name: middle2, block: unit, out: 80}
  - {name: up4, block: up, out: 64, undo: down4.conv, skip: down3}
  - {name: up3, block: up, out: 48, undo: down3.conv, skip: context}
  - {name: up2, block: up, out: 32, undo: down2.conv, skip: down1}
  - {name: up1, block: up, out: 24, undo: down1.conv, skip: stem}
  - {name: scores, op: linear, out: $classes, bias: true}

classes:
  names: [ground, building, vegetation, vehicle, other]
  asprs: [2, 6, 5, 64, 1]  # ASPRS has no code for vehicles. 64 is the first that is left to users.
  asprs_fallback: 1

training: {voxels: 40000, shift: 16}
