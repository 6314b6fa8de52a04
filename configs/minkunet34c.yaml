version: 1
description: MinkowskiEngine's MinkUNet34C for coloured indoor scans. It gives class scores for each voxel.

params: {width: 1, classes: 20}

voxelize:
  size: 0.02
  features: [r / 255 - 0.5, g / 255 - 0.5, b / 255 - 0.5]

blocks:
  residual:
    params: {out: , project: false}
    layers:
      - {name: conv1, op: subm_conv, out: int($out * $width), kernel: 3}
      - {name: norm1, op: batch_norm}
      - {name: relu1, op: relu}
      - {name: conv2, op: subm_conv, out: int($out * $width), kernel: 3}
      - {name: norm2, op: batch_norm}
      - name: downsample
        from: input
        when: $project
        layers:
          - {op: subm_conv, out: int($out * $width), kernel: 1}
          - {op: batch_norm}
      - {name: add, op: add, from: [norm2, downsample]}
      - {name: relu2, op: relu}
  stage:
    params: {out: , blocks: , project: true}
    layers:
      - {block: residual, out: $out, project: $project}
      - {block: residual, out: $out}
      - {block: residual, out: $out, when: int($blocks / 3)}
      - {block: residual, out: $out, when: int($blocks / 4)}
      - {block: residual, out: $out, when: int($blocks / 5)}
      - {block: residual, out: $out, when: int($blocks / 6)}

layers:
  - {name: conv0p1s1, op: subm_conv, out: int(32 * $width), kernel: 5}
  - {name: bn0, op: batch_norm}
  - {name: relu0, op: relu}

  - {name: conv1p1s2, op: conv, out: int(32 * $width), kernel: 2, stride: 2}
  - {name: bn1, op: batch_norm}
  - {name: relu1, op: relu}
  - {name: block1, block: stage, out: 32, blocks: 2, project: false}

  - {name: conv2p2s2, op: conv, out: int(32 * $width), kernel: 2, stride: 2}
  - {name: bn2, op: batch_norm}
  - {name: relu2, op: relu}
  - {name: block2, block: stage, out: 64, blocks: 3}

  - {name: conv3p4s2, op: conv, out: int(64 * $width), kernel: 2, stride: 2}
  - {name: bn3, op: batch_norm}
  - {name: relu3, op: relu}
  - {name: block3, block: stage, out: 128, blocks: 4}

  - {name: conv4p8s2, op: conv, out: int(128 * $width), kernel: 2, stride: 2}
  - {name: bn4, op: batch_norm}
  - {name: relu4, op: relu}
  - {name: block4, block: stage, out: 256, blocks: 6}

  - {name: convtr4p16s2, op: inverse_conv, out: int(256 * $width), undo: conv4p8s2}
  - {name: bntr4, op: batch_norm}
  - {name: relutr4, op: relu}
  - {name: concat4, op: concat, from: [relutr4, block3]}
  - {name: block5, block: stage, out: 256, blocks: 2}

  - {name: convtr5p8s2, op: inverse_conv, out: int(128 * $width), undo: conv3p4s2}
  - {name: bntr5, op: batch_norm}
  - {name: relutr5, op: relu}
  - {name: concat5, op: concat, from: [relutr5, block2]}
  - {name: block6, block: stage, out: 128, blocks: 2}

  - {name: convtr6p4s2, op: inverse_conv, out: int(96 * $width), undo: conv2p2s2}
  - {name: bntr6, op: batch_norm}
  - {name: relutr6, op: relu}
  - {name: concat6, op: concat, from: [relutr6, block1]}
  - {name: block7, block: stage, out: 96, blocks: 2}

  - {name: convtr7p2s2, op: inverse_conv, out: int(96 * $width), undo: conv1p1s2}
  - {name: bntr7, op: batch_norm}
  - {name: relutr7, op: relu}
  - {name: concat7, op: concat, from: [relutr7, relu0]}
  - {name: block8, block: stage, out: 96, blocks: 2}
  - {name: final, op: subm_conv, out: $classes, kernel: 1, bias: true}

classes:  # ScanNet's.
  names: [wall, floor, cabinet, bed, chair, sofa, table, door, window, bookshelf, picture, counter, desk,
          curtain, refrigerator, shower curtain, toilet, sink, bathtub, other furniture]
  ids: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 14, 16, 24, 28, 33, 34, 36, 39]
