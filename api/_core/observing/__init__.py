"""The journal and the metrics, by which others see into this process."""
