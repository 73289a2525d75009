"""The operators that torch-npu, CANN and vllm-ascend's compiled kernels provide, in plain torch.

Each operator takes the real one's arguments, and reads and writes caches in the real one's layout.
Only the modes that the tested models use are here. Any other mode fails an assertion, or raises
TypeError for an unknown argument, and so cannot give a silently wrong result.

    layers           torch_npu: norms, activations, matrix products and sampling
    attention        torch_npu: the paged KV cache, and attention over it
    mla              torch_npu: what multi-head latent attention needs beyond that
    extension        torch.ops._C_ascend, vllm-ascend's own extension
    gated_delta_net  fla_npu: the convolution and the recurrence of Qwen's hybrid models

The letters in shapes are CANN's: T tokens, B sequences, S tokens of one sequence, N heads, and D
the size of a head.
"""
