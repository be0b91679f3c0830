"""Cross-entropy over an angular margin, without the logits matrix."""
