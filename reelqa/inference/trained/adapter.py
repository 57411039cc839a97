"""A LoRA adapter on a pretrained model's language model, through peft."""

import re
from collections.abc import Callable, Mapping

import peft
from torch import Tensor, nn

from reelqa.features.chat_model import ChatModel
from reelqa.models.pretrained import PretrainedModel
from reelqa.util.errors import ReelqaError


class Adapter(nn.Module):
    """The trainable weights alone. They are shared with the network, which is no submodule.

    A checkpoint, an optimizer and a process group therefore never see the frozen weights.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.weights = nn.ParameterDict()
        for name, weight in network.named_parameters():
            if weight.requires_grad:
                self.weights[name.replace(".", "/")] = weight  # a key cannot contain a dot

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        """Gradients are averaged over processes only for a graph that `forward` returned."""
        return compute_loss()

    def load_weights(self, weights: Mapping[str, Tensor], origin: object) -> None:
        try:
            self.load_state_dict(weights)
        except RuntimeError as error:
            raise ReelqaError(
                f"the weights of {origin} do not fit this adapter; use the same --model and "
                "lora_rank"
            ) from error


def inject_lora(model: ChatModel, options: PretrainedModel.Options) -> peft.PeftModel:
    """Adapt every linear layer of the language model, in place. The head is left frozen."""
    network = model.network
    decoder = network.get_decoder()
    decoder_name = next(name for name, module in network.named_modules() if module is decoder)
    head = network.get_output_embeddings()
    layer_names = {
        name.rpartition(".")[2]
        for name, module in decoder.named_modules()
        if isinstance(module, nn.Linear) and module is not head
    }
    config = peft.LoraConfig(
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        # The vision encoder has layers with the same names.
        target_modules=rf"{re.escape(decoder_name)}\..*\.({'|'.join(sorted(layer_names))})",
    )
    peft_model = peft.get_peft_model(network, config)
    assert isinstance(peft_model, peft.PeftModel)
    return peft_model.eval()
