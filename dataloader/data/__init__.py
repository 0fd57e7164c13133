"""What users build: datasets, samplers and the split among ranks."""
