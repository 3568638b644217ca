"""Several engines behind one client: replicas and prefill workers, in this process or on a cluster's machines."""
