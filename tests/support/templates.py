"""Chat templates of each shape that real models have, and tiny models that use them."""

import copy
import functools

import tiny
import transformers

_TEXT = (
    "{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content or [] %}{{ part.text }}{% endfor %}{% endif %}"
)
_CALLS = "{% for call in m.tool_calls or [] %}[call {{ call.function | tojson }}]{% endfor %}"


def _turns(reply=_TEXT, opening="", other=_TEXT):
    return (
        (
            "{% for d in documents or [] %}[doc {{ d.text }}]\n{% endfor %}"
            "{% for t in tools or [] %}[tool {{ t.function.name }}]\n{% endfor %}"
            "{% for m in messages %}<|im_start|>{{ m.role }}: "
            f"{{% if m.role == 'assistant' %}}{reply}{_CALLS}{{% else %}}{other}{{% endif %}}"
            "<|im_end|>{{ '\n' }}{% endfor %}"
            f"{{% if add_generation_prompt %}}<|im_start|>assistant: {opening}{{% endif %}}"
        )
        .replace("}}: ", "}}{{ '\n' }}")
        .replace("assistant: ", "assistant{{ '\n' }}")
    )


TEMPLATES = {
    "plain": _turns(),
    "trimmed": _turns("{{ (m.content or '') | trim }}", other="{{ m.content | trim }}"),
    "empty reasoning": _turns("<think></think>" + _TEXT),
    "channels": _turns("<|channel|>final<|message|>" + _TEXT),
    "opens reasoning": _turns("{{ (m.content or '').split('</think>')[-1] }}", "<think>"),
    "json results": _turns(other="{{ m.content | tojson if m.role == 'tool' else m.content }}"),
    "late system": (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %} "
        + _TEXT
        + _CALLS
        + "<|im_end|>{% else %}[INST] {% if loop.last and messages[0].role == 'system' %}"
        "{{ messages[0].content }} / {% endif %}{{ m.content }}[/INST]{% endif %}{% endfor %}"
    ),
}


@functools.cache
def _tokenizer():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@functools.cache
def chatting(shape="plain", head="CausalLM", **settings):
    """A tiny Llama that holds a real tokenizer with one of these templates."""
    tokenizer = copy.deepcopy(_tokenizer())
    tokenizer.chat_template = TEMPLATES[shape]
    size = dict(tiny.FAMILIES["llama"][1], max_position_embeddings=2048, pad_token_id=16)
    config = transformers.LlamaConfig(**size, vocab_size=len(tokenizer), **settings)
    model = tiny.randomise(getattr(transformers, f"LlamaFor{head}")(config))
    model.tokenizer = tokenizer
    return model


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def by_template(model, chat, **options):
    """A chat's ids, by transformers' own call."""
    return model.tokenizer.apply_chat_template(chat, return_dict=True, **options)["input_ids"]
