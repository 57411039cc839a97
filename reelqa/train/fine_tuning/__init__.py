"""Fine-tune a pretrained image-text-to-text model with LoRA, from stored visual tokens."""
