"""Running a training step on shapes alone, allocating as PyTorch's CUDA path would. Imported only by child processes.

Tensors "on the GPU" are meta tensors. Three layers make torch treat them as CUDA tensors:

- `pretend` changes what Python sees, so optimizers, checkpoints and model libraries take their CUDA branches.
- `composites` runs torch's own C++ autocast and device-dependent operators on stand-ins that claim to be on CUDA.
- `tracer` receives the operators that remain. `operators` works out what each would allocate, by the
  rules in `kernels` and `attention`.
"""
