"""OpenPCDet's own YAML files, translated into configs that extend the backbone presets."""
