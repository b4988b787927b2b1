"""LayerNorm and RMSNorm, with their hand-derived error bounds."""
