"""The custom ops of `torch.library`, which stand for a call in a traced program."""
