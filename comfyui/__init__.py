"""ComfyUI nodes for a Stagemesh gateway. They need only the packages that ComfyUI itself has."""

from .nodes import Chat, Edit, Image, Speech, Video

NODE_CLASS_MAPPINGS = {f"Stagemesh{node.__name__}": node for node in (Image, Edit, Video, Speech, Chat)}
NODE_DISPLAY_NAME_MAPPINGS = {name: f"Stagemesh {node.__name__}" for name, node in NODE_CLASS_MAPPINGS.items()}
