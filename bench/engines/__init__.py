"""Full-size vLLM engines with random weights, and the work that they are timed on."""
