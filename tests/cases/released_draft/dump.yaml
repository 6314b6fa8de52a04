# Drafted by spcli.capture. To run it on clouds, replace `input` by `voxelize`.
version: 1
weights: dump.safetensors
input: {channels: 2, axes: 3, shape: [6, 3, 2]}
layers:
  - {name: '0', op: subm_conv, out: 3, kernel: [3, 1, 1]}
  # NOT TRACED: tanh in 1. This stand-in only copies.
  - {name: untraced, op: linear, out: 3}
  - {name: '2', op: subm_conv, out: 2, kernel: 1}
outputs: ['2']
