"""The ComfyUI nodes. The root of the repository hands them to ComfyUI."""
