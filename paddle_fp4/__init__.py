"""FP4 training and fused tensor-parallel matmuls for PaddlePaddle."""
