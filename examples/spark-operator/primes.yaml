apiVersion: sparkoperator.k8s.io/v1beta2
kind: SparkApplication
metadata:
  name: primes
spec:
  type: Python
  mode: cluster
  image: apache/spark:4.3.0
  sparkVersion: 4.3.0
  mainApplicationFile: local:///app/primes.py
  sparkConf:
    # By default Spark starts after 30 s with the executors that Slurm has let through.
    spark.scheduler.minRegisteredResourcesRatio: "1"
    spark.scheduler.maxRegisteredResourcesWaitingTime: 1h
    # This Spark also creates a NetworkPolicy, which the operator's chart gives it no right to.
    spark.kubernetes.driver.pod.excludedFeatureSteps: org.apache.spark.deploy.k8s.features.NetworkPolicyFeatureStep
  volumes:
  - {name: app, configMap: {name: primes}}
  driver:
    cores: 1
    memory: 512m
    serviceAccount: spark-operator-spark
    volumeMounts:
    - {name: app, mountPath: /app}
  executor:
    instances: 2
    cores: 1
    memory: 512m
