version: 1
description: CenterPoint for nuScenes, from points to boxes (OpenPCDet's cbgs_voxel0075_res3d_centerpoint.yaml).
extends: centerpoint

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
  branch:
    params: {out: }
    layers:
      - layers:
          - {op: subm_conv, out: 64, kernel: 3, bias: true}
          - {op: batch_norm}
          - {op: relu}
      - {op: subm_conv, out: $out, kernel: 3, bias: true}
  group:
    params: {classes: }
    layers:
      - {name: hm, block: branch, from: input, out: $classes}
      - {name: center, block: branch, from: input, out: 2}
      - {name: center_z, block: branch, from: input, out: 1}
      - {name: dim, block: branch, from: input, out: 3}
      - {name: rot, block: branch, from: input, out: 2}
      - {name: vel, block: branch, from: input, out: 2}

layers:
  - {name: map_to_bev, op: densify, from: bev}
  - name: backbone_2d
    layers:
      - {name: blocks.0, block: neck_stage, out: 128, stride: 1}
      - {name: deblocks.0, block: upsample, stride: 1}
      - {name: blocks.1, block: neck_stage, from: blocks.0, out: 256, stride: 2}
      - {name: deblocks.1, block: upsample, stride: 2}
      - {name: concat, op: concat, from: [deblocks.0, deblocks.1]}
  - name: dense_head
    layers:
      - name: shared_conv
        layers:
          - {op: subm_conv, out: 64, kernel: 3, bias: true}
          - {op: batch_norm}
          - {op: relu}
      - {name: heads_list.0, block: group, from: shared_conv, classes: 1}
      - {name: heads_list.1, block: group, from: shared_conv, classes: 2}
      - {name: heads_list.2, block: group, from: shared_conv, classes: 2}
      - {name: heads_list.3, block: group, from: shared_conv, classes: 1}
      - {name: heads_list.4, block: group, from: shared_conv, classes: 2}
      - {name: heads_list.5, block: group, from: shared_conv, classes: 2}

boxes:
  head: centers
  groups:
    - {from: dense_head.heads_list.0, classes: [car]}
    - {from: dense_head.heads_list.1, classes: [truck, construction_vehicle]}
    - {from: dense_head.heads_list.2, classes: [bus, trailer]}
    - {from: dense_head.heads_list.3, classes: [barrier]}
    - {from: dense_head.heads_list.4, classes: [motorcycle, bicycle]}
    - {from: dense_head.heads_list.5, classes: [pedestrian, traffic_cone]}
  velocity: true
  min_score: 0.1
  max_candidates: 500
  center_range: [-61.2, -61.2, -10, 61.2, 61.2, 10]
  nms_iou: 0.2
  max_boxes: 83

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
