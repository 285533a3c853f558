apiVersion: v2
name: minio
description: One MinIO server with a persistent volume
version: 0.1.0
