"""The client of the Hugging Face hub: model names, requests, snapshots and folders."""
