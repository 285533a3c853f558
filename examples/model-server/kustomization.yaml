resources: [server.yaml]
configMapGenerator:
  - {name: model-server, files: [train.py, serve.py]}
