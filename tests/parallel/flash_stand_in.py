"""flash-attn's two kernels in plain torch, under transformers' own code for flash attention."""

from itertools import pairwise

import torch

from tests.parallel.support import tiny_model


def dense(q, k, v, softmax_scale, causal, window_size=(-1, -1), softcap=0.0, s_aux=None):
    k, v = (x.repeat_interleave(q.size(2) // x.size(2), 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * softmax_scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    behind = torch.arange(q.size(1))[:, None] - torch.arange(k.size(1))
    hidden = ((behind < 0) & causal) | ((behind > window_size[0]) & (window_size[0] >= 0))
    scores = scores.masked_fill(hidden, -torch.inf)
    if s_aux is not None:
        scores = torch.cat([scores, s_aux.view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1)[..., : k.size(1)], v)


def varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, window_size=(-1, -1), softcap=0.0, s_aux=None, **options
):
    options |= {"window_size": window_size, "softcap": softcap, "s_aux": s_aux}
    documents = [slice(*ends) for ends in pairwise(cu_seqlens_q.tolist())]
    return torch.cat([dense(q[None, d], k[None, d], v[None, d], **options)[0] for d in documents])


def flash_model(architecture="llama", **settings):
    from transformers import modeling_flash_attention_utils as flash

    kernels = dense, varlen, None, flash._pad_input, flash._unpad_input
    flash._lazy_imports = lambda *args, **kwargs: kernels
    flash.fa_peft_integration_check = lambda q, k, v, dtype: (q, k, v)  # it would cast to 16 bits
    model = tiny_model(architecture, **settings)
    model.config._attn_implementation = "flash_attention_2"
    return model
