"""Holds fbgemm_gpu's embedding tables against plain torch's, on any device."""

import torch

from sb.benchmarks.operators.vbe_params import VbeParams
from sb.benchmarks.operators.vbe_requests import make_requests
from sb.benchmarks.operators.vbe_tables import open_tables

# Empty bags and repeated rows; and several ranks, since with one a wrong order of blocks would go unseen.
UNEVEN = {
    "batch_size_list": [7, 16, 2],
    "embedding_dim_list": [4, 16, 8],
    "num_embeddings_list": [5, 200, 30],
    "bag_size_list": [6, 2, 3],
    "bag_size_sigma_list": [2, 3, 0],
    "alpha_list": [0, 1.2, 0],
    "num_ranks": 3,
}
VARIANTS = [
    {},
    {"weighted": True, "emb_bounds_check": 0},
    {"emb_pooling_mode": "mean", "emb_bounds_check": 3},
    {"bag_size_list": [6, 0, 0], "bag_size_sigma_list": [0, 0, 0]},
    {"emb_weights_dtype": "fp16", "weighted": True},
    {"emb_weights_dtype": "fp16", "emb_output_dtype": "fp16", "emb_stochastic_rounding": True},
]


def assert_implementations_agree(variant, device):
    given = {**UNEVEN, **variant, "bench_iterations": 3}
    layout, requests = make_requests(VbeParams(**given))
    assert min(sizes.min() for sizes in layout.bag_sizes) == 0
    fbgemm, plain = (
        open_tables(VbeParams(**given, implementation=name), layout, device)[0]
        for name in ("fbgemm", "torch")
    )
    for (theirs, _), (ours, _) in zip(fbgemm.state(), plain.state(), strict=True):
        ours.copy_(theirs)
    tolerance = dict.fromkeys(("atol", "rtol"), 8e-3 if any("dtype" in name for name in variant) else 1e-5)
    for request in requests:
        output = fbgemm.forward(request.to(device))
        torch.testing.assert_close(plain.forward(request.to(device)), output, **tolerance)
        gradient = torch.rand_like(output)
        fbgemm.backward(gradient)
        plain.backward(gradient)
        torch.testing.assert_close(plain.state(), fbgemm.state(), **tolerance)
