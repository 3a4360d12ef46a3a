"""A family: in each layer a norm, and one matrix with a role of its own."""

from typing import ClassVar

from tensorroll_cli.models.families.base import Family
from tensorroll_cli.models.parameters import Part, Role
from tensorroll_cli.models.steps import Transposed

MIXER = Role("mixer", norm="mix_norm")


class Mixer(Family):
    name: ClassVar[str] = "mixer"
    embedding_source: ClassVar[str] = "words.weight"
    layers_source: ClassVar[str] = "stack"
    mlx_model_type: ClassVar[str] = "mixer_lm"

    def settings(self):
        return {"block_count": self.layers, "embedding_length": self.hidden_size}

    def layer_parts(self, layer):
        yield Part("norm.weight", "mix_norm.weight", (self.hidden_size,))
        yield Part("mix.weight", "mix.weight", (2 * self.hidden_size, self.hidden_size), MIXER, (Transposed(),))

    def outer_parts(self):
        yield Part("norm.weight", "output_norm.weight", (self.hidden_size,))

    def mlx_config(self):
        return {"mix_size": 2 * self.hidden_size}

    def mlx_name(self, name):
        return name.replace(".mix.", ".mix_proj.")
