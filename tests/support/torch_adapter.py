"""A framework adapter for torch: it runs the shared loop in this process, and is the others' reference."""

import torch
from torch.nn import functional

from sb.benchmarks.frameworks import adapter
from sb.benchmarks.models.optimisers import MOMENTUM


class Torch:
    version = torch.__version__
    reshape = staticmethod(torch.reshape)
    transpose = staticmethod(torch.permute)
    dropout = staticmethod(functional.dropout)
    tensor = staticmethod(torch.from_numpy)

    def count_gpus(self):
        return 0

    def use_cpu(self, threads):
        torch.set_num_threads(threads)

    def synchronize(self):
        pass

    def weight(self, array, *, trained):
        return torch.from_numpy(array).requires_grad_(trained)

    def cast(self, x, dtype):
        return x.to(getattr(torch, dtype))

    def activate(self, x, function):
        return x.softmax(-1) if function == "softmax" else getattr(functional, function)(x)

    def embed(self, table, ids):
        return table[ids]

    def convolve(self, x, kernel, stride, padding):
        return functional.conv2d(x, kernel, None, stride, padding)

    def max_pool(self, x):
        return functional.max_pool2d(x, 3, 2, 1)

    def mean_pool(self, x):
        return x.mean((2, 3))

    def batch_norm(self, x, scale, shift, mean, variance):
        return functional.batch_norm(x, mean, variance, scale, shift, training=True)

    def layer_norm(self, x, scale, shift):
        return functional.layer_norm(x, scale.shape, scale, shift, adapter.LAYER_NORM_EPSILON)

    def cross_entropy(self, logits, classes):
        return functional.cross_entropy(logits, classes.long())

    def trainer(self, loss, weights, optimiser, loss_scale):
        rate, decay = optimiser.rate, optimiser.decay
        update = (
            torch.optim.SGD(weights, rate, MOMENTUM, weight_decay=decay, nesterov=True)
            if optimiser.kind == "sgd"
            else torch.optim.AdamW(weights, rate, weight_decay=decay)
        )

        def step(inputs, classes):
            value = loss(inputs, classes)
            value.backward()  # unscaled, so that it shows whether the others undo their scaling
            update.step()
            update.zero_grad()
            return value.detach()

        return step
