version: 1
description: VoxelNeXt for nuScenes, from points to boxes (OpenPCDet's cbgs_voxel0075_voxelnext.yaml).
extends: voxelnext

blocks:
  branch:
    params: {out: }
    layers:
      - layers:
          - {op: subm_conv, out: 128, kernel: 1, bias: true}
          - {op: batch_norm}
          - {op: relu}
      - {op: subm_conv, out: $out, kernel: 1, bias: true}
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
  - name: dense_head  # It runs on the backbone's own sites: there is no dense image.
    layers:
      - {name: heads_list.0, block: group, from: input, classes: 1}
      - {name: heads_list.1, block: group, from: input, classes: 2}
      - {name: heads_list.2, block: group, from: input, classes: 2}
      - {name: heads_list.3, block: group, from: input, classes: 1}
      - {name: heads_list.4, block: group, from: input, classes: 2}
      - {name: heads_list.5, block: group, from: input, classes: 2}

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
        conv5: backbone_3d.conv5
        conv6: backbone_3d.conv6
        conv_out: backbone_3d.conv_out
        shared_conv: backbone_3d.shared_conv
