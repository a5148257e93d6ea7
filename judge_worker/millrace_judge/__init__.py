"""Group in, scored group out."""
