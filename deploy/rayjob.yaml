# One sweep on a KubeRay cluster that grows from no GPUs to 16, and is deleted afterwards.
#
# The claim `quantsweep` holds the spec, the results and any local models and data. Pods on several nodes
# mount it, so it must be ReadWriteMany. The spec needs `resources: {device: cuda}`.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: quantsweep
spec:
  entrypoint: quantsweep run /data/sweep.yaml --results /data/results --wait
  activeDeadlineSeconds: 86400
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"  # that of the image; without it, the probes call wget
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray-head
              image: registry.example.com/quantsweep:0.1.0
              envFrom: [{secretRef: {name: quantsweep, optional: true}}]
              resources: {limits: {cpu: "4", memory: 16Gi}}
              volumeMounts: [{name: data, mountPath: /data}]
          volumes: [{name: data, persistentVolumeClaim: {claimName: quantsweep}}]
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: registry.example.com/quantsweep:0.1.0
                envFrom: [{secretRef: {name: quantsweep, optional: true}}]
                resources: {limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}}
                volumeMounts: [{name: data, mountPath: /data, readOnly: true}]
            volumes: [{name: data, persistentVolumeClaim: {claimName: quantsweep}}]
