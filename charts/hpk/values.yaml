# The login node, and the account there. hpk must be installed for that account.
host: ""
port: 22
user: ""
# The login node's public key, as `ssh-keyscan HOST` prints it. Several lines may be given.
hostKey: ""
# A Secret in the release's namespace that holds the account's private key, without a passphrase.
sshKeySecret: ""
sshKeySecretKey: ssh-privatekey

# A host to go through: host and hostKey, and optionally port and user. It takes the same private key.
jump: {}

# The name of the Node. By default, the release's.
nodeName: ""
# How the account's shell starts hpk, such as "module load slurm && ~/venv/bin/hpk".
command: env PATH="$PATH":"$HOME"/.hpk/bin:"$HOME"/.local/bin hpk
# hpk's settings, on top of the account's config.yaml, such as {slurm: {account: physics}}.
settings: {}

# The namespaces whose pods the site may run, and so whose Secrets and tokens it can get. Empty means all.
namespaces: []
# Whether pods at the site may connect to this cluster's Services and pods. They reach the API server in any case.
homeServices: true

# Built from container/Containerfile.
image:
  repository: hpk
  tag: "" # by default, the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# For the tunnel's pod, and the one that runs at uninstall.
resources:
  requests: {cpu: 50m, memory: 96Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations: []
