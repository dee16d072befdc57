"""The kernels, each written once in the shader IR, and the code that launches them."""
