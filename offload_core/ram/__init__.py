"""The host's side of streaming: how much RAM a model may use, and each weight's route to the link."""
