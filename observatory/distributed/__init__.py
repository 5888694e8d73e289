"""What differs between one device, DDP, FSDP and DeepSpeed, and how ranks tell each other."""
