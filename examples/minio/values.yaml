image: quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z
user: admin
password: "" # empty: made up at the first install, and kept
buckets: [artifacts]
storage: 10Gi
memory: 1Gi
annotations: {} # for the server's pod, such as slurm-job.hpk.io/time
