"""Training in TensorFlow, PaddlePaddle and MindSpore. Nothing here imports torch."""
