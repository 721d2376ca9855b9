# One training job on KubeRay 1.6 or later: one pod with two GPUs.
# Set the entrypoint, the image, the resources and the claim, which all pods must be able to write to at once.
# Give a pod all of a node's GPUs before you add pods. Between pods, even on one node, NCCL sums every gradient
# over slow TCP, unless you add your cluster's RDMA resource to the limits, and the capability IPC_LOCK.
apiVersion: v1
kind: ConfigMap
metadata:
  name: pepo-ray
data:
  # Without this file in its HOME, Ray asks cloud metadata addresses where it is, even with usage stats off.
  ray_bootstrap_config.yaml: "{}"
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: pepo
spec:
  entrypoint: pepo train recipe=qwen3_1_7b cluster.address=auto run.dir=/shared/runs/first
  backoffLimit: 3 # each retry gets new pods, and resumes from the last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token # KubeRay makes one for this cluster, and keeps it in a Secret
    headGroupSpec:
      rayStartParams: &start
        object-store-memory: "2147483648"
      template: &pod
        spec:
          securityContext: {fsGroup: 1000} # the image's user
          containers:
            - name: ray
              image: pepo-rl:cuda
              env:
                - {name: HOME, value: /home/pepo}
                - {name: HF_HOME, value: /shared/huggingface}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: huggingface, key: token, optional: true}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                # Ray still posts one report, to say that reports are off. This is no URL, so it sends nothing.
                - {name: RAY_USAGE_STATS_REPORT_URL, value: "off"}
              resources:
                limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "2"}
              volumeMounts:
                - {name: shared, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
                - name: ray-settings
                  mountPath: /home/pepo/ray_bootstrap_config.yaml
                  subPath: ray_bootstrap_config.yaml
          volumes:
            - name: shared
              persistentVolumeClaim: {claimName: pepo-shared}
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 16Gi}
            - name: ray-settings
              configMap: {name: pepo-ray}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0 # further pods like the head; these need RDMA
        minReplicas: 0
        maxReplicas: 64
        rayStartParams: *start
        template: *pod
