"""A Llama run edge by edge with its own modules, as the definition of a circuit has it."""

import torch


def naive_run(model, ids, kept=None, ablated=None, at_neurons=lambda layer, neurons: None):
    """Return the last logits, and every sender's output and every layer's neurons by name.

    `kept` holds the (sender, receiver) pairs that are intact, or maps each to a mask of positions.
    Any other edge carries its sender's entry in `ablated`.
    """
    inner, outputs, neurons = model.model, {}, {}
    outputs["embed"] = inner.embed_tokens(torch.tensor([ids]))
    turns = inner.rotary_emb(outputs["embed"], torch.arange(len(ids))[None])
    mask = torch.full((len(ids),) * 2, -torch.inf).triu(1)[None, None]

    def carried(sender, receiver):
        if kept is None:
            return outputs[sender]
        if (sender, receiver) not in kept:
            return ablated[sender]
        if isinstance(kept, dict):
            return torch.where(kept[sender, receiver][:, None], outputs[sender], ablated[sender])
        return outputs[sender]

    def given(receiver, senders):
        return sum(carried(sender, receiver) for sender in senders)

    for layer, block in enumerate(inner.layers):
        attention, earlier = block.self_attn, list(outputs)
        for head in range(4):
            name = f"L{layer}H{head}"
            inputs = {r: block.input_layernorm(given(f"{name}.{r}", earlier)) for r in "qkv"}
            own = (torch.arange(32) // 8 == head).float()
            hooks = [
                getattr(attention, f"{r}_proj").register_forward_pre_hook(lambda *_, u=u: (u,))
                for r, u in inputs.items()
            ]
            hooks.append(
                attention.o_proj.register_forward_pre_hook(lambda _, z, own=own: (z[0] * own,))
            )
            output, _ = attention(inputs["q"], position_embeddings=turns, attention_mask=mask)
            outputs[name] = output
            for hook in hooks:
                hook.remove()

        def see_neurons(_, inputs, layer=layer):
            neurons[f"neurons{layer}"] = inputs[0]
            return at_neurons(layer, inputs[0])

        with block.mlp.down_proj.register_forward_pre_hook(see_neurons):
            normed = block.post_attention_layernorm(given(f"MLP{layer}", list(outputs)))
            outputs[f"MLP{layer}"] = block.mlp(normed)
    return model.lm_head(inner.norm(given("logits", list(outputs))))[0, -1], outputs | neurons
