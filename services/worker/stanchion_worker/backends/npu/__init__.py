"""Ascend NPUs, through the fused operations of torch-npu."""
