"""The Ray controller, which keeps one actor running for each replica of each deployment.

It is a separate process because Ray terminates a client that loses its connection to the cluster.
"""
