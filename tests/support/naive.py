"""The equations as the papers write them: dense, in float64, and sharing no code with the package.

Weights are never read. Projections and norms are probed by calling the model's own modules, and
each whole `y` is a tensor that the model produced, wherever the model produces one.
"""

import contextlib
from dataclasses import dataclass

import torch


@dataclass
class Step:
    x: torch.Tensor  # [dest, d_model]
    F: torch.Tensor  # [head, dest, src, d_model], what each head sends, after any branch norm
    y: torch.Tensor
    norm: object = None  # the frozen post-norm
    mlp_norm: object = None


def record(model, *args, **kwargs):
    """The input and output of every module in one run, by module."""
    seen = {}

    def keep(module, inputs, output):
        copy = output.clone() if torch.is_tensor(output) else output
        seen[module] = (inputs[0] if inputs else None), copy

    handles = [module.register_forward_hook(keep) for module in set(model.modules())]
    with torch.no_grad():
        model(*args, **kwargs)
    for handle in handles:
        handle.remove()
    return seen


@torch.no_grad()
def frozen(norm, whole):
    """The linear map of `norm` at the scale of `whole` [dest, d_model], for [..., dest, src, d]."""
    norm = getattr(norm, "original_component", norm)
    size = whole.shape[-1]

    def call(u):
        return norm(u.float().view(1, -1, size))[0].double()

    beta = call(torch.zeros(size))
    centres = (call(torch.ones(size)) - beta).abs().max() < 1e-2
    # Alternating signs have mean 0 and variance 1, and at this size epsilon does not count.
    signs = torch.tensor([1.0, -1.0]).repeat(size // 2)
    gamma = (call(1e3 * signs) - beta) * signs

    def centre(u):
        return u - u.mean(-1, keepdim=True) if centres else u

    unscaled = gamma * centre(whole.double())
    sigma = unscaled.norm(dim=-1) / (call(whole) - beta).norm(dim=-1)
    return lambda u: gamma * centre(u) / sigma[:, None, None]


@torch.no_grad()
def sent(pattern, value, project):
    """A_hij * v_hj @ W_O[h], by running the output projection on one head's part at a time."""
    heads, _, sources = pattern.shape
    d_head = project.width // heads
    value = value.reshape(sources, -1, d_head)
    value = value.repeat_interleave(heads // value.shape[1], 1)
    alone = torch.eye(heads)[:, None, :, None] * value[None]
    through = project(alone.flatten(2)) - project(torch.zeros(1, 1, project.width))
    return pattern.double()[..., None] * through.double()[:, None]


def projection(call, width):
    def project(z):
        return call(z)

    project.width = width
    return project


def lens_attention(attention, seen, clip=None):
    """F and the attention's whole output, for a TransformerLens attention module."""
    if hasattr(attention, "o"):
        value, z = seen[attention.v.hook_out][1], seen[attention.o.hook_in][1]
        call = attention.o.original_component
    else:
        value, z = seen[attention.hook_v][1], seen[attention.hook_z][1]

        def call(z):
            return z @ attention.W_O.flatten(0, 1) + attention.b_O

    z = z.flatten(2)
    value = value.clamp(-clip, clip) if clip else value
    F = sent(seen[attention.hook_pattern][1][0], value[0], projection(call, z.shape[-1]))
    return F, call(z)[0].detach()


def decoder_steps(model, family, tokens):
    seen = record(model, tokens[None])
    config = getattr(getattr(model, "original_model", None), "config", model.cfg)
    steps = []
    for block in model.blocks:
        modules = block._modules
        x = seen[modules.get("hook_in") or block.hook_resid_pre][1][0]
        F, out = lens_attention(block.attn, seen, getattr(config, "clip_qkv", None))
        if family in ("gemma2", "gemma3", "olmo2"):
            norm = modules.get("ln1_post") or block.ln1
            F = frozen(norm, out)(F)
        F = F * getattr(config, "residual_multiplier", 1)
        if family in ("pythia", "gptj", "phi", "falcon", "cohere", "attn_only"):
            y = x + out
        elif "hook_in" not in modules:
            y = seen[block.hook_resid_mid][1][0]
        else:
            y = seen[(block.mlp if family == "olmo2" else block.ln2).hook_in][1].view_as(x)
        steps.append(Step(x.double(), F, y.double()))
    last = model.blocks[-1]._modules
    return steps, seen[last.get("hook_out") or last["hook_resid_post"]][1][0]


def plain_step(seen, x, attention, value, out, norm=None, y=None):
    F = sent(seen[attention][1][-1][0], seen[value][1][0], projection(out, out.in_features))
    if norm is None:
        return Step(x[0].double(), F, y[0].double())
    return Step(x[0].double(), F, seen[norm][1][0].double(), frozen(norm, seen[norm][0][0]))


def encoder_steps(model, tokens, **options):
    """Of a plain Hugging Face encoder, or a HookedEncoder."""
    steps = []
    if type(model).__name__ == "HookedEncoder":
        seen = record(model, tokens[None], **options)
        for b in model.blocks:
            x, (before, y) = seen[b.hook_resid_pre][1][0], seen[b.ln1]
            F, _ = lens_attention(b.attn, seen)
            norms = frozen(b.ln1, before[0]), frozen(b.ln2, seen[b.ln2][0][0])
            steps.append(Step(x.double(), F, y[0].double(), *norms))
        return steps, seen

    seen = record(model, tokens[None], output_attentions=True, **options)
    x = seen[model.base_model.embeddings][1]
    distil = model.config.model_type == "distilbert"
    for b in (model.base_model.transformer if distil else model.base_model.encoder).layer:
        a = b.attention
        if distil:
            step, last = (
                plain_step(seen, x, a, a.v_lin, a.out_lin, b.sa_layer_norm),
                b.output_layer_norm,
            )
        else:
            step = plain_step(seen, x, a.self, a.self.value, a.output.dense, a.output.LayerNorm)
            last = b.output.LayerNorm
        step.mlp_norm = frozen(last, seen[last][0][0])
        steps.append(step)
        x = seen[last][1]
    return steps, seen


def translator_steps(model, source, decoder):
    """Encoder, decoder and cross steps of a plain encoder-decoder, or a HookedEncoderDecoder."""
    found = {"encoder": [], "decoder": [], "cross": []}
    if type(model).__name__ == "HookedEncoderDecoder":
        seen = record(
            model, source[None], decoder[None], one_zero_attention_mask=source[None] * 0 + 1
        )
        for kind in found:
            for b in model.encoder if kind == "encoder" else model.decoder:
                if kind == "cross":
                    attention, x, y = b.cross_attn, b.hook_resid_mid, b.hook_resid_mid_cross
                else:
                    attention, x, y = b.attn, b.hook_resid_pre, b.hook_resid_mid
                F, _ = lens_attention(attention, seen)
                found[kind].append(Step(seen[x][1][0].double(), F, seen[y][1][0].double()))
        return found

    seen = record(model, source[None], decoder_input_ids=decoder[None], output_attentions=True)
    for name, stack in (("encoder", model.get_encoder()), ("decoder", model.get_decoder())):
        kinds = [name, "cross"] if name == "decoder" else [name]
        for b in stack.block if "t5" in model.config.model_type else stack.layers:
            x = seen[b][0]
            for k, kind in enumerate(kinds):
                if "t5" in model.config.model_type:
                    a = b.layer[k].EncDecAttention if k else b.layer[k].SelfAttention
                    step = plain_step(seen, x, a, a.v, a.o, y=seen[b.layer[k]][1][0])
                else:
                    a = b.encoder_attn if k else b.self_attn
                    norms = [b.self_attn_layer_norm, b.final_layer_norm]
                    norms[1:1] = [b.encoder_attn_layer_norm] if name == "decoder" else []
                    if model.config.model_type in ("bart", "marian"):
                        step = plain_step(seen, x, a, a.v_proj, a.out_proj, norms[k])
                    else:
                        step = plain_step(seen, x, a, a.v_proj, a.out_proj, y=seen[norms[k + 1]][0])
                found[kind].append(step)
                x = step.y[None]
    return found


def matrix(step, measure="l1", cross=False):
    T = step.F.sum(0)
    if cross:
        T = torch.cat([T, step.x[:, None]], 1)
    else:
        T = T + torch.eye(len(T))[..., None] * step.x[:, None]
    T = step.norm(T) if step.norm else T
    y = step.y[:, None]
    c = (
        (y.abs().sum(-1) - (y - T).abs().sum(-1)).clamp(min=0)
        if measure == "l1"
        else T.norm(dim=-1)
    )
    for i in (c.sum(-1) == 0).nonzero()[:, 0]:
        c[i, -1 if cross else i] = 1
    return c / c.sum(-1, keepdim=True)


def rollouts(matrices):
    """R_0 = I, R_1, ..., R_L."""
    found = [torch.eye(len(matrices[0])).double()]
    for C in matrices:
        found.append(C @ found[-1])
    return found


def plus_rollouts(found):
    """R_0 = [0 | I], ..., R_L, and E."""
    E = rollouts([matrix(step) for step in found["encoder"]])[-1]
    size = len(found["decoder"][0].x)
    R = [torch.cat([torch.zeros(size, len(E)), torch.eye(size)], 1).double()]
    for own, cross in zip(found["decoder"], found["cross"], strict=True):
        X = matrix(cross, cross=True)
        from_encoder = torch.cat([X[:, :-1] @ E, torch.zeros(size, size)], 1)
        R.append(torch.diag(X[:, -1]) @ matrix(own) @ R[-1] + from_encoder)
    return R, E


class _HeldPatterns(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        output = func(*args, **kwargs or {})
        return output.detach() if func.__name__ == "softmax" else output


@contextlib.contextmanager
def held_linear(model):
    """Give an eager GPT-2 or Llama the gradients of frozen-linear's rules."""

    def norm(module, args, output):
        centres = isinstance(module, torch.nn.LayerNorm)
        u = args[0] - args[0].mean(-1, keepdim=True) * centres
        linear = module.weight * u / u.square().mean(-1, keepdim=True).sqrt().detach()
        return linear + (output - linear).detach()

    def activation(_, args, output):
        return args[0] * (output / args[0]).detach()

    def halved(_, args):
        return (args[0] + args[0].detach()) / 2

    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if "Norm" in type(module).__name__:
                stack.enter_context(module.register_forward_hook(norm))
            elif name.endswith(("act", "act_fn")):
                stack.enter_context(module.register_forward_hook(activation))
            elif name.endswith("down_proj"):
                stack.enter_context(module.register_forward_pre_hook(halved))
        stack.enter_context(_HeldPatterns())
        yield
