"""The stages that draw for BAGEL, HunyuanImage-3.0 and Dynin-Omni, which diffusers does not have."""
