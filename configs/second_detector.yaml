version: 1
description: SECOND for KITTI, from points to boxes (OpenPCDet's kitti_models/second.yaml).
extends: second

blocks:
  neck_stage:  # On a full grid, subm_conv is torch's Conv2d with one ring of padding.
    params: {out: , stride: }
    layers:
      - {name: 1, op: conv, out: $out, kernel: 3, stride: $stride, padding: 1}
      - {name: 2, op: batch_norm, eps: 1e-3}
      - {name: 3, op: relu}
      - {name: 4, op: subm_conv, out: $out, kernel: 3}
      - {name: 5, op: batch_norm, eps: 1e-3}
      - {name: 6, op: relu}
      - {name: 7, op: subm_conv, out: $out, kernel: 3}
      - {name: 8, op: batch_norm, eps: 1e-3}
      - {name: 9, op: relu}
      - {name: 10, op: subm_conv, out: $out, kernel: 3}
      - {name: 11, op: batch_norm, eps: 1e-3}
      - {name: 12, op: relu}
      - {name: 13, op: subm_conv, out: $out, kernel: 3}
      - {name: 14, op: batch_norm, eps: 1e-3}
      - {name: 15, op: relu}
      - {name: 16, op: subm_conv, out: $out, kernel: 3}
      - {name: 17, op: batch_norm, eps: 1e-3}
      - {name: 18, op: relu}
  upsample:
    params: {stride: }
    layers:
      - {op: conv_transpose, out: 256, kernel: $stride, stride: $stride}
      - {op: batch_norm, eps: 1e-3}
      - {op: relu}

layers:
  - {name: map_to_bev, op: densify, from: bev}
  - name: backbone_2d
    layers:
      - {name: blocks.0, block: neck_stage, out: 128, stride: 1}
      - {name: deblocks.0, block: upsample, stride: 1}
      - {name: blocks.1, block: neck_stage, from: blocks.0, out: 256, stride: 2}
      - {name: deblocks.1, block: upsample, stride: 2}
      - {name: concat, op: concat, from: [deblocks.0, deblocks.1]}
  - name: dense_head  # Each cell has 6 anchors, each with 3 scores, 7 residuals and 2 directions.
    layers:
      - {name: conv_cls, op: subm_conv, from: input, out: 18, kernel: 1, bias: true}
      - {name: conv_box, op: subm_conv, from: input, out: 42, kernel: 1, bias: true}
      - {name: conv_dir_cls, op: subm_conv, from: input, out: 12, kernel: 1, bias: true}

boxes:
  head: anchors
  classes: [Car, Pedestrian, Cyclist]
  scores: dense_head.conv_cls
  residuals: dense_head.conv_box
  directions: dense_head.conv_dir_cls
  anchors:
    - {size: [3.9, 1.6, 1.56], bottom: -1.78, headings: [0, 1.57]}
    - {size: [0.8, 0.6, 1.73], bottom: -0.6, headings: [0, 1.57]}
    - {size: [1.76, 0.6, 1.73], bottom: -0.6, headings: [0, 1.57]}
  min_score: 0.1
  max_candidates: 4096
  nms_iou: 0.01
  max_boxes: 500

checkpoint:
  names:
    openpcdet:
      rename:
        conv_input: backbone_3d.conv_input
        conv1: backbone_3d.conv1
        conv2: backbone_3d.conv2
        conv3: backbone_3d.conv3
        conv4: backbone_3d.conv4
        conv_out: backbone_3d.conv_out
