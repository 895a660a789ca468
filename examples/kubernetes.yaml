# An elastic job with one launcher in each pod, for Kubernetes 1.31 or later.
#
#   kubectl create secret generic training --from-literal=secret="$(openssl rand -hex 32)"
#   kubectl apply -f kubernetes.yaml
#   kubectl patch job training -p '{"spec": {"parallelism": 6}}'
apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  parallelism: 3
  backoffLimit: 20
  # A pod that is drained, preempted or asked to leave is replaced, and is no failure.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore
        onExitCodes: {operator: In, values: [143]}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 90
      containers:
        - name: worker
          image: your-training-image
          command: [kungfu-run]
          args:
            - -self=$(POD_IP)
            - -np=1
            - -min-np=1
            - -max-np=16
            - -rendezvous=redis://training-store:6379
            - -job-id=training-$(JOB_UID)
            - -once
            - -leave-timeout=60s
            - python
            - train.py
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: JOB_UID
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
            - name: KUNGFU_JOB_SECRET
              valueFrom: {secretKeyRef: {name: training, key: secret}}
---
# The volume keeps the job's record when this pod is moved. Whoever can reach this Redis can change
# the job's size, or end it. Give it a password or a NetworkPolicy on a shared cluster.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: training-store
spec:
  serviceName: training-store
  selector:
    matchLabels: {app: training-store}
  template:
    metadata:
      labels: {app: training-store}
    spec:
      containers:
        - name: redis
          image: redis:7
          args: [--save, "", --appendonly, "yes", --appendfsync, always]
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 1Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: training-store
spec:
  selector: {app: training-store}
  ports:
    - port: 6379
