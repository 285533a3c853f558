"""slurmrestd in the place of Slurm's programs, for hosts that lack them.

runner.py answers the client's command lines as the programs would, so the client and all that reads its replies are
the same either way. It sends requests through connection.py, which gets tokens from token.py. request.py turns flags
into a job's description, and listing.py turns jobs and nodes into lines. The API has two dialects: v0.0.38, which is
the newest of Slurm 22.05 and takes sbatch's own syntax, and v0.0.40 and later, which take the controller's fields.
"""
