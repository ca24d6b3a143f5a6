"""The settings that saved weights depend on."""

from typing import Any, NotRequired, TypedDict


class Architecture(TypedDict):
    """A checkpoint's `network`. Only some algorithms have the optional keys."""

    fcnet_hiddens: list[int]
    fcnet_activation: str | None
    conv_filters: list[list[int]] | None
    attention_dim: int
    encoder: Any  # `module:callable`, a callable, or None
    encoder_config: dict[str, object]
    recurrent: bool
    share_weights: bool
    normalize_observations: bool
    layer_norm: NotRequired[bool]  # applies to new weights; saved weights record their own
    image_layer_norm: NotRequired[bool]  # the same
    robust_normalization: NotRequired[bool]  # also recorded in saved weights
    feedback: NotRequired[list[str] | None]
    communication: NotRequired[str | None]
    dueling: NotRequired[bool]
    mixing_embed_dim: NotRequired[int]
    mixer_skip: NotRequired[bool]  # also recorded in saved weights
    other_mixer: NotRequired[str | None]
    critic_encoder: NotRequired[str | None]
    min_critic_width: NotRequired[int]
    normalize_values: NotRequired[bool]
