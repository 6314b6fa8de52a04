version: 1
description: mmdetection3d's MinkUNet34 for SemanticKITTI, on spconv. It gives class scores for each voxel.
extends: minkunet34

voxelize:
  shape: occupied  # On spconv the grid ends at the last voxel, so an odd axis loses its last slab at each stride.

checkpoint:
  names:
    minkowski: null
    torchsparse: null
    spconv:
      rename:
        conv_input: backbone.conv_input
        encoder: backbone.encoder
        decoder: backbone.decoder
        conv_seg: decode_head.conv_seg
      endings:
        net.0: "0"
        net.1: "1"
        norm1: bn1
        norm2: bn2
