# A driver collects one number from each of four workers, which are the pods of two Jobs.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: squares
spec:
  successPolicy: {operator: All, targetReplicatedJobs: [driver]}
  replicatedJobs:
  - name: driver
    template:
      spec:
        template:
          spec:
            containers:
            - name: main
              image: busybox:1.36
              resources: {limits: {cpu: 1, memory: 64Mi}}
              command: [sh, -c]
              args:
              - |
                for worker in 0-0 0-1 1-0 1-1; do
                  until square=$(wget -qO- http://squares-workers-$worker.squares:8080); do sleep 1; done
                  sum=$((sum + square))
                done
                echo "the sum of the squares is $sum"
  - name: workers
    replicas: 2
    template:
      spec:
        parallelism: 2
        completions: 2
        template:
          spec:
            terminationGracePeriodSeconds: 1
            containers:
            - name: main
              image: busybox:1.36
              resources: {limits: {cpu: 2, memory: 64Mi}}
              env:
              - name: JOB
                valueFrom: {fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/job-index']"}}
              command: [sh, -c]
              args:
              - |
                number=$((2 * JOB + JOB_COMPLETION_INDEX + 1))
                echo $((number * number)) >/tmp/index.html
                exec httpd -f -p 8080 -h /tmp
