"""What changes a job's memory beside its model: quantization, adapters, sharding, generation and 8-bit Adam."""
