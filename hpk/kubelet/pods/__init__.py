"""Takes each pod from the API server to its job, and its status back.

workers.py passes news from the watch, the link and the back end to the pod's worker (worker.py), which alone changes
what is known of the pod. The worker decides nothing: it asks hpk.core.sync what to do next, and does it.
"""
