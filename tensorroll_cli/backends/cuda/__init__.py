"""The kernels of cuda/, compiled and launched through pycuda."""
