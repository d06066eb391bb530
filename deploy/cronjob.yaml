# A nightly sweep whose trials run on an existing Ray cluster. For your own, run this where the spec is /data/sweep.yaml:
#
#   quantsweep schedule add /data/sweep.yaml --results /data/results --print kubernetes \
#       --address raycluster-head-svc:6379 --wait --image registry.example.com/quantsweep:0.1.0 --time-zone Etc/UTC
apiVersion: batch/v1
kind: CronJob
metadata:
  name: quantsweep-sweep
spec:
  schedule: 0 2 * * *
  timeZone: Etc/UTC
  startingDeadlineSeconds: 21600
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: 72000
      backoffLimit: 3
      podFailurePolicy:
        rules:
        - action: FailJob
          onExitCodes:
            operator: In
            values:
            - 1
            - 2
            - 3
      template:
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 120
          containers:
          - name: nightly
            image: registry.example.com/quantsweep:0.1.0
            command:
            - sh
            - -c
            - timeout 300 ray start --address "$0" --num-cpus 0 --num-gpus 0 --disable-usage-stats; exec "$@"
            - raycluster-head-svc:6379
            - quantsweep
            - nightly
            - /data/sweep.yaml
            - --results
            - /data/results
            - --address
            - raycluster-head-svc:6379
            - --wait
            envFrom:
            - secretRef:
                name: quantsweep
                optional: true
            volumeMounts:
            - name: work
              mountPath: /data
            - name: shared-memory
              mountPath: /dev/shm
          volumes:
          - name: work
            persistentVolumeClaim:
              claimName: quantsweep
          - name: shared-memory
            emptyDir:
              medium: Memory
