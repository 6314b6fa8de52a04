version: 1
description: mmdetection3d's MinkUNet34 for SemanticKITTI, on TorchSparse or MinkowskiEngine. It gives class scores for each voxel.

params: {width: 1, classes: 19, deep: true}  # Without `deep`, it is that project's MinkUNet18.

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
  stem:
    layers:
      - {name: net.0, op: subm_conv, out: int(32 * $width), kernel: 3}
      - {name: net.1, op: batch_norm}
      - {name: net.2, op: relu}
  residual:
    params: {out: , project: false}
    layers:
      - {name: conv1, op: subm_conv, out: int($out * $width), kernel: 3}
      - {name: norm1, op: batch_norm}
      - {name: relu1, op: relu}
      - {name: conv2, op: subm_conv, out: int($out * $width), kernel: 3}
      - {name: norm2, op: batch_norm}
      - name: downsample.net
        from: input
        when: $project
        layers:
          - {op: subm_conv, out: int($out * $width), kernel: 1}
          - {op: batch_norm}
      - {name: add, op: add, from: [norm2, downsample.net]}
      - {name: relu2, op: relu}
  encoder:
    params: {in: , out: , blocks: }
    layers:
      - name: 0.net
        layers:
          - {op: conv, out: int($in * $width), kernel: 2, stride: 2}
          - {op: batch_norm}
          - {op: relu}
      - {block: residual, out: $out, project: $out - $in}
      - {block: residual, out: $out}
      - {block: residual, out: $out, when: $deep * ($blocks > 2)}
      - {block: residual, out: $out, when: $deep * ($blocks > 3)}
      - {block: residual, out: $out, when: $deep * ($blocks > 4)}
      - {block: residual, out: $out, when: $deep * ($blocks > 5)}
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
  - {name: conv_input, block: stem, repeat: 2}
  - name: encoder
    layers:
      - {block: encoder, in: 32, out: 32, blocks: 2}
      - {block: encoder, in: 32, out: 64, blocks: 3}
      - {block: encoder, in: 64, out: 128, blocks: 4}
      - {block: encoder, in: 128, out: 256, blocks: 6}
  - name: decoder
    layers:
      - {block: decoder, out: 256, undo: encoder.3.0.net.0, skip: encoder.2}
      - {block: decoder, out: 128, undo: encoder.2.0.net.0, skip: encoder.1}
      - {block: decoder, out: 96, undo: encoder.1.0.net.0, skip: encoder.0}
      - {block: decoder, out: 96, undo: encoder.0.0.net.0, skip: conv_input}
  - {name: conv_seg, op: linear, out: $classes, bias: true}

classes:  # SemanticKITTI's.
  names: [car, bicycle, motorcycle, truck, other-vehicle, person, bicyclist, motorcyclist, road, parking,
          sidewalk, other-ground, building, fence, vegetation, trunk, terrain, pole, traffic-sign]
  ids: [10, 11, 15, 18, 20, 30, 31, 32, 40, 44, 48, 49, 50, 51, 70, 71, 72, 80, 81]
  asprs: [1, 1, 1, 1, 1, 1, 1, 1, 11, 11, 2, 2, 6, 1, 5, 5, 2, 1, 1]

checkpoint:
  names:
    minkowski:
      rename:
        conv_input: backbone.conv_input
        encoder: backbone.encoder
        decoder: backbone.decoder
        conv_seg: decode_head.conv_seg
    torchsparse:
      rename:
        conv_input: backbone.conv_input
        encoder: backbone.encoder
        decoder: backbone.decoder
        conv_seg: decode_head.conv_seg
      endings:
        conv1: net.0
        norm1: net.1
        conv2: net.3
        norm2: net.4
        downsample.net.0: downsample.0
        downsample.net.1: downsample.1
