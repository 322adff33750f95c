"""Write, verify and train diffusion-model adapters for RL frameworks."""

__version__ = "0.2.0"
