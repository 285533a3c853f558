"""A small asynchronous client of the Kubernetes API server.

Objects are plain JSON. An Api sends requests and watches, and an Informer keeps a local copy of one resource and
tells its listeners of each change. Read api.py first, and then informer.py.
"""
