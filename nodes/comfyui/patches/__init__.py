"""LoRAs and other weight patches, with stock's arithmetic."""
