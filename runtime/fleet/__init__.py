"""Several engines behind one: replicas and prefill workers, in this process or on a cluster's machines.

A request goes from the dispatcher through a member's link to a worker, and its tokens come back the same way.
"""
