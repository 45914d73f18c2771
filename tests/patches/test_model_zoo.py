import torch
from mmpretrain.engine import Lamb
from mmpretrain.models import SwinTransformerV2
from torch import nn


def test_lamb_updates_a_scalar_like_a_vector_of_one_element():
    weights = [nn.Parameter(torch.full(shape, 2.0)) for shape in ((), (1,))]
    for weight in weights:
        optimizer = Lamb([weight], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()
    assert weights[0].shape == () and weights[0].item() == weights[1].item() < 2


def test_swin_v2_loads_strictly_and_keeps_the_tables_of_its_window_size():
    arch = dict(embed_dims=8, depths=[1] * 4, num_heads=[1] * 4, extra_norm_every_n_blocks=0)
    saved, model = (SwinTransformerV2(arch, img_size=64, window_size=size) for size in (4, 2))
    model.load_state_dict(saved.state_dict(), strict=True)
    assert torch.equal(model.patch_embed.projection.weight, saved.patch_embed.projection.weight)
    assert model.stages[0].blocks[0].attn.w_msa.relative_position_index.shape == (4, 4)
