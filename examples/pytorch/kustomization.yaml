resources: [ddp.yaml]
configMapGenerator:
- {name: ddp, files: [train.py]}
