apiVersion: v2
name: factoring
description: An operator that runs a pod for each Factoring, and checks new ones in a webhook
version: 0.1.0
