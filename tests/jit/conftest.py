from support.tiny_kernel import compiles, entries, root

__all__ = ["compiles", "entries", "root"]
