{
 "version": 1,
 "layers": [
  {
   "name": "subm_conv0",
   "op": "subm_conv",
   "from": [
    "input"
   ],
   "out": 4,
   "bias": true,
   "kernel": [
    3,
    3,
    1
   ],
   "dilation": 1
  },
  {
   "name": "batch_norm1",
   "op": "batch_norm",
   "from": [
    "subm_conv0"
   ],
   "eps": 0.001
  },
  {
   "name": "relu2",
   "op": "relu",
   "from": [
    "batch_norm1"
   ]
  },
  {
   "name": "avg_pool3",
   "op": "avg_pool",
   "from": [
    "relu2"
   ],
   "kernel": 2,
   "stride": [
    2,
    1,
    1
   ]
  },
  {
   "name": "subm_conv4",
   "op": "subm_conv",
   "from": [
    "avg_pool3"
   ],
   "out": 4,
   "bias": true,
   "kernel": 3,
   "dilation": 1
  },
  {
   "name": "batch_norm5",
   "op": "batch_norm",
   "from": [
    "subm_conv4"
   ],
   "eps": 1e-05
  },
  {
   "name": "gelu6",
   "op": "gelu",
   "from": [
    "batch_norm5"
   ]
  },
  {
   "name": "subm_conv7",
   "op": "subm_conv",
   "from": [
    "gelu6"
   ],
   "out": 4,
   "bias": true,
   "kernel": 3,
   "dilation": 1
  },
  {
   "name": "add8",
   "op": "add",
   "from": [
    "subm_conv7",
    "avg_pool3"
   ]
  },
  {
   "name": "relu9",
   "op": "relu",
   "from": [
    "add8"
   ]
  },
  {
   "name": "conv10",
   "op": "conv",
   "from": [
    "relu9"
   ],
   "out": 4,
   "bias": true,
   "kernel": 2,
   "stride": 2
  },
  {
   "name": "layer_norm11",
   "op": "layer_norm",
   "from": [
    "conv10"
   ],
   "eps": 0.001
  },
  {
   "name": "relu12",
   "op": "relu",
   "from": [
    "layer_norm11"
   ]
  },
  {
   "name": "inverse_conv13",
   "op": "inverse_conv",
   "from": [
    "relu12"
   ],
   "out": 4,
   "bias": true,
   "undo": "conv10"
  },
  {
   "name": "layer_norm14",
   "op": "layer_norm",
   "from": [
    "inverse_conv13"
   ],
   "eps": 0.001
  },
  {
   "name": "relu15",
   "op": "relu",
   "from": [
    "layer_norm14"
   ]
  },
  {
   "name": "concat16",
   "op": "concat",
   "from": [
    "relu15",
    "relu9"
   ]
  },
  {
   "name": "linear17",
   "op": "linear",
   "from": [
    "concat16"
   ],
   "out": 4
  },
  {
   "name": "conv18",
   "op": "conv",
   "from": [
    "linear17"
   ],
   "out": 4,
   "bias": true,
   "kernel": 3,
   "stride": 2,
   "padding": 1
  },
  {
   "name": "batch_norm19",
   "op": "batch_norm",
   "from": [
    "conv18"
   ],
   "eps": 0.001
  },
  {
   "name": "relu20",
   "op": "relu",
   "from": [
    "batch_norm19"
   ]
  },
  {
   "name": "linear21",
   "op": "linear",
   "from": [
    "relu20"
   ],
   "out": 5,
   "bias": true
  }
 ]
}